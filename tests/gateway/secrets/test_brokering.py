import base64

import pytest
import trio

from tests.support.bench import BOUND, gateway
from tests.support.pki import HOST, KEY


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


def bound(**settings):
    return {**BOUND, "secrets": {"TOKEN": {"to": [HOST], **settings}}}


@pytest.mark.parametrize("header", ["Authorization", "x-api-key", "X-Goog-Api-Key", "PRIVATE-TOKEN"])
async def test_the_key_is_swapped_into_a_credential_header(header):
    async with gateway() as bench:
        assert (await bench.get("/v1?q=1", {header: f"token {bench.placeholder}"})).status == 200
        assert bench.requests[0].headers[header.lower()] == f"token {KEY}"
        row = await bench.row()
        assert (row["verdict"], row["secrets"], row["path"], row["status"]) == (
            "allow",
            ["TOKEN"],
            "/v1?q=1",
            200,
        )


@pytest.mark.parametrize("shape", ["user:{}", "{}:", "{}:x-oauth-basic", "üser:{}"])
async def test_basic_credentials_are_decoded_swapped_and_encoded_again(shape):
    async with gateway() as bench:
        await bench.get("/", {"Authorization": basic(shape.format(bench.placeholder))})
        assert bench.requests[0].headers["authorization"] == basic(shape.format(KEY))


async def test_two_secrets_can_be_the_two_halves_of_basic():
    policy = {"secrets": {"TOKEN": {"to": HOST}, "USER": {"to": HOST}}}
    async with gateway(policy, environ={"USER": "made-up-user-name"}) as bench:
        user = bench.handle.placeholders["USER"]
        await bench.get("/", {"Authorization": basic(f"{user}:{bench.placeholder}")})
        assert bench.requests[0].headers["authorization"] == basic(f"made-up-user-name:{KEY}")


async def test_a_secret_that_is_itself_base64_credentials_is_swapped_whole():
    key = base64.b64encode(b"someone:made-up-password").decode()
    async with gateway(key=key) as bench:
        await bench.get("/", {"Authorization": f"Basic {bench.placeholder}"})
        assert bench.requests[0].headers["authorization"] == f"Basic {key}"


async def test_a_placeholder_anywhere_else_is_plain_text():
    async with gateway() as bench:
        text = bench.placeholder
        await bench.get(f"/{text}?k={text}", {"X-Note": text}, method="POST", body=text.encode())
        assert KEY.encode() not in bench.upstreams[0].received
        assert bench.upstreams[0].received.count(text.encode()) == 4
        row = await bench.row()
        assert (row["secrets"], [each["header"] for each in row["unswapped"]]) == (
            [],
            ["x-note", "(path)", "(query)"],
        )


async def test_a_secret_can_name_further_headers():
    async with gateway(bound(headers=["X-Team-Key"])) as bench:
        await bench.get("/", {"x-team-key": bench.placeholder})
        assert bench.requests[0].headers["x-team-key"] == KEY


@pytest.mark.parametrize(
    ("host", "port"), [("open.example.test", 443), ("other.example.test", 443), (HOST, 80), (HOST, 8443)]
)
async def test_a_placeholder_toward_another_host_or_over_plain_http_is_misdirected(host, port):
    async with gateway() as bench:
        for headers in (bench.bearer, {"Authorization": basic(f"u:{bench.placeholder}")}):
            response = await bench.get("/", headers, host=host, port=port)
            assert (response.status, response.reason) == (403, "secret_misdirected")
        assert bench.dials == bench.lookups == []


async def test_a_placeholder_toward_an_unbound_path_of_its_own_host_is_not_allowed():
    policy = {"allow": [HOST], "secrets": {"TOKEN": {"to": [{"host": HOST, "paths": ["/v1/**"]}]}}}
    async with gateway(policy) as bench:
        assert (await bench.get("/files", bench.bearer)).reason == "not_allowed"
        assert (await bench.get("/v1/../files", bench.bearer)).reason == "ambiguous_path"
        assert bench.dials == []
        assert (await bench.get("/v1/../files")).status == 200


@pytest.mark.parametrize(
    "headers",
    [{"Authorization": "Bearer someone-elses"}, {"Authorization": basic("a:b")}, {"api-key": "theirs"}],
)
async def test_a_bound_host_refuses_other_credentials(headers):
    async with gateway() as bench:
        assert (await bench.get("/", headers)).reason == "foreign_credential"
        assert (
            await bench.get("/", {**headers, "x-api-key": bench.placeholder})
        ).reason == "foreign_credential"
        assert bench.dials == []
        assert (await bench.get("/", headers, host="open.example.test")).status == 200
    async with gateway(bound(exclusive=False)) as bench:
        assert (await bench.get("/", headers)).status == 200


async def test_a_redirect_goes_back_to_the_client():
    async with gateway() as bench:
        bench.replies_with(
            b"HTTP/1.1 302 Found\r\nLocation: https://open.example.test/\r\nContent-Length: 0\r\n\r\n"
        )
        assert (await bench.get("/", bench.bearer)).status == 302
        assert bench.lookups == [HOST]


async def test_a_real_value_that_the_sandbox_sends_is_kept_out_of_the_log():
    async with gateway() as bench:
        await bench.get(f"/?q={KEY}")
        assert (await bench.row())["path"] == f"/?q={bench.placeholder}"


async def test_a_command_runs_again_after_its_ttl_and_old_values_stay_scrubbed(tmp_path, monkeypatch):
    (source := tmp_path / "value").write_text("first-made-up-value\n")
    async with gateway(bound(**{"from": {"command": ["cat", str(source)], "ttl": 300}})) as bench:
        source.write_text("second-and-longer-made-up-value\n")
        await bench.get("/", bench.bearer)
        real_time = trio.current_time
        monkeypatch.setattr(trio, "current_time", lambda: real_time() + 301)
        bench.replies_with(
            b"HTTP/1.1 200 OK\r\n\r\nfirst-made-up-value second-and-longer-made-up-value", then_close=True
        )
        response = await bench.get("/", bench.bearer)
        sent = [request.headers["authorization"] for request in bench.requests]
        assert sent == ["Bearer first-made-up-value", "Bearer second-and-longer-made-up-value"]
        assert b"made-up" not in response.body
        assert response.body.count(bench.placeholder.encode()) == 2

        source.unlink()
        monkeypatch.setattr(trio, "current_time", lambda: real_time() + 700)
        response = await bench.get("/", bench.bearer)
        assert (response.status, response.reason, len(bench.requests)) == (502, "secret_unavailable", 2)


@pytest.mark.parametrize(
    "name",
    [
        *("x-access-token", "git", "oauth2", "__token__", "api", "octocat", "first.last+tag@corp.example"),
        *(
            "oauth2accesstoken",
            "gitlab+deploy-token-1234567",
            "x-bitbucket-api-token-auth",
            "robot$project+builder",
        ),
        *(
            "00000000-0000-0000-0000-000000000000",
            "github-actions[bot]",
            "VssSessionToken",
            "a-long-login-name-1987",
        ),
    ],
)
async def test_usual_user_names_pass_beside_the_placeholder(name):
    async with gateway() as bench:
        assert (await bench.get("/", {"Authorization": basic(f"{name}:{bench.placeholder}")})).status == 200


@pytest.mark.parametrize(
    "theirs",
    [
        "ghp_" + "a" * 36,
        "hf_someoneelsestoken",
        "0123456789abcdef0123456789abcdef01234567",
        "3f2504e0-4f89-41d3-9a0c-0305e82c3301",
        "Zq8-Xw3_Vt6-Rs9_Pm2L",
    ],
)
@pytest.mark.parametrize(
    "header", ["{theirs}:{ours}", "{ours}:{theirs}", "{theirs} {ours}:", "Bearer {theirs}, {ours}"]
)
async def test_a_credential_beside_the_placeholder_is_foreign_unless_it_is_listed(theirs, header):
    async with gateway() as bench:
        text = header.format(theirs=theirs, ours=bench.placeholder)
        headers = {"Authorization": text if text.startswith("Bearer") else basic(text)}
        response = await bench.get("/", headers)
        assert (response.reason, "secrets.TOKEN.beside" in response.error) == ("foreign_credential", True)
        assert theirs not in response.error + bench.handle.log.path.read_text()
        await bench.change(bound(beside=[theirs]))
        assert (await bench.get("/", headers)).status == 200


async def test_any_password_beside_the_placeholder_is_foreign():
    async with gateway() as bench:
        response = await bench.get("/", {"Authorization": basic(f"{bench.placeholder}:their password")})
        assert response.reason == "foreign_credential"
