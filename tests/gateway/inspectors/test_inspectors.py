"""The presets' rules about bodies, through a real gateway."""

import gzip
import json

import pytest

from tests.support import pki
from tests.support.bench import gateway
from tests.support.pki import KEY

BATCH, JSON = "/acme/app.git/info/lfs/objects/batch", {"Content-Type": "application/json"}
ISSUED = "made-up-issued-token-0123456789"
HOSTS = ("github.com", "api.github.com", "huggingface.co", "cas-server.xethub.hf.co")


def preset(name):
    return gateway({"use": name}, environ={"GITHUB_TOKEN": KEY, "HF_TOKEN": KEY})


async def ask(bench, url, body=b"", headers=JSON, *, reply=b"ok", reply_headers=None, token=None):
    async def handler(peer):
        bench.requests.append(await peer.next_request())
        await peer.respond(reply, reply_headers)

    bench.handler, bench.upstream_tls = handler, pki.server_context(names=HOSTS)
    host, slash, path = url.partition("/")
    headers = {**headers, "Authorization": f"Bearer {token or next(iter(bench.handle.variables.values()))}"}
    return await bench.get(slash + path, headers, host=host, method="POST" if body else "GET", body=body)


@pytest.mark.parametrize(
    ("query", "body", "reason"),
    [
        ("", b'{"operation": "download", "objects": []}', None),
        ("", b'{"operation": "upload", "objects": []}', "not_allowed"),
        ("", b'{"operation": "download", "Operation": "upload"}', "not_allowed"),
        ("", b'{"operation": "download", "oper\\u0061tion": "upload"}', "bad_request"),
        ("?operation=upload", b'{"operation": "download"}', "not_allowed"),
        ("", b'{"operation": "Upload"}', "bad_request"),
        ("", b'{"objects": []}', "bad_request"),
        ("", b"operation=upload", "bad_request"),
        ("", b"[" * 100_000, "bad_request"),
    ],
    ids=range(9),
)
async def test_github_read_lets_only_lfs_downloads_through(query, body, reason):
    async with preset("github-read") as bench:
        response = await ask(bench, f"github.com{BATCH}{query}", body)
        assert (response.reason, [each.body for each in bench.requests]) == (reason, [] if reason else [body])


async def test_a_compressed_batch_is_read_and_its_operation_recorded():
    async with preset("github-read") as bench:
        body = gzip.compress(b'{"operation": "upload"}')
        assert (
            await ask(bench, f"github.com{BATCH}", body, {"Content-Encoding": "gzip"})
        ).reason == "not_allowed"
        assert (await bench.row())["lfs"] == ["upload"]


@pytest.mark.parametrize(
    ("query", "body", "reason"),
    [
        ("", {"query": "{viewer {login}}", "variables": {"text": "tempCloneToken"}}, None),
        ("", {"query": '{repository(owner: "a", name: "b") {alias: tempCloneToken}}'}, "denied_by_rule"),
        ("", [{"query": "{viewer {login}}"}, {"query": "{a {tempCloneToken}}"}], "denied_by_rule"),
        ("?query=%7BtempClone%54oken%7D", {"query": "{viewer {login}}"}, "denied_by_rule"),
        ("", {"query": {"nested": "tempCloneToken"}}, "bad_request"),
        ("", {"id": "a stored query"}, "bad_request"),
    ],
)
async def test_github_refuses_graphql_that_asks_for_a_credential(query, body, reason):
    async with preset("github") as bench:
        assert (
            await ask(bench, f"api.github.com/graphql{query}", json.dumps(body).encode())
        ).reason == reason
        assert "viewer" not in bench.handle.log.path.read_text()


@pytest.mark.parametrize("content_type", ["application/json; charset=utf-8", "application/javascript"])
async def test_a_clone_token_is_taken_out_at_any_depth(content_type):
    repository = {"name": 'the "temp_clone_token": "field"', "temp_clone_token": ISSUED}
    reply = json.dumps({**repository, "parent": repository, "source": {"temp_clone_token": None}})
    headers = {"Content-Type": content_type, "Content-Encoding": "gzip"}
    async with preset("github-read") as bench:
        response = await ask(
            bench, "api.github.com/repos/acme/app", reply=gzip.compress(reply.encode()), reply_headers=headers
        )
        assert (response.body.decode(), (await bench.row())["scrubbed"]) == (reply.replace(ISSUED, ""), 2)


async def test_a_file_that_only_mentions_the_field_is_not_changed():
    async with preset("github-read") as bench:
        text = b'{"temp_clone_token": "a fixture"}'
        response = await ask(
            bench, "api.github.com/repos/acme/app/contents/a.json", reply=text, reply_headers=JSON
        )
        assert response.body == text


async def test_hugging_faces_storage_token_works_as_a_placeholder():
    async with preset("huggingface") as bench:
        response = await ask(
            bench,
            "huggingface.co/api/models/acme/model/xet-read-token/main",
            reply=json.dumps({"accessToken": ISSUED}).encode(),
            reply_headers={"X-Xet-Access-Token": ISSUED},
        )
        token = json.loads(response.body)["accessToken"]
        assert (response.headers["x-xet-access-token"], ISSUED in repr(response)) == (token, False)
        await ask(bench, "cas-server.xethub.hf.co/v1/reconstructions/0a", token=token)
        assert bench.requests[-1].headers["authorization"] == f"Bearer {ISSUED}"


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ({"allow": {"host": pki.HOST, "withhold": "token"}}, "unscrubbable"),
        ({"allow": pki.HOST, "deny": {"host": pki.HOST, "graphql": "token"}}, "not_allowed"),
    ],
)
async def test_a_request_that_has_left_is_cut_by_a_rule_that_would_have_read_it(rules, reason):
    async def handler(peer):
        await peer.next_request()
        await bench.change(rules)
        await peer.respond(json.dumps({"token": ISSUED}).encode(), JSON)

    async with gateway({"allow": pki.HOST}) as bench:
        bench.handler = handler
        assert (await bench.get(method="POST", body=b'{"query": "{token}"}')).reason == reason


@pytest.mark.parametrize(
    ("content_type", "reply", "expected"),
    [
        (
            "application/json",
            b'{"token": {"token": ["a"]}, "b": {"token": 12}}',
            b'{"token": null, "b": {"token": null}}',
        ),
        ("text/plain", b' [{"token": "a"}]', b' [{"token": ""}]'),
        ("text/plain", b'+ "token": "in a diff"', b'+ "token": "in a diff"'),
    ],
)
async def test_a_withheld_field_is_blanked_whatever_its_kind_and_after_a_redirect(
    content_type, reply, expected
):
    async with gateway({"allow": {"host": pki.HOST, "withhold": "token", "follow": "redirects"}}) as bench:
        bench.replies_with(
            b"HTTP/1.1 302 Found\r\nLocation: https://open.example.test/\r\nContent-Length: 0\r\n\r\n"
        )
        await bench.get()
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nContent-Length: {len(reply)}\r\n\r\n"
        bench.replies_with(head.encode() + reply)
        assert (await bench.get(host="open.example.test")).body == expected


async def test_an_offered_rule_withholds_what_the_hosts_other_rules_do():
    async with preset("github-read") as bench:
        refused = await ask(bench, "api.github.com/user/starred")
        assert refused.error.count("withhold: [temp_clone_token]") == 2
