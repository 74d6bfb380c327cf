import ssl
from datetime import UTC, datetime
from ipaddress import ip_address

import pytest
import trio
import trustme

from keyless_gateway import limits
from tests.support import pki
from tests.support.bench import PUBLIC_ADDRESS, gateway
from tests.support.peers import Http1, Raw
from tests.support.pki import HOST

PUBLIC = {"mode": "public"}


async def test_a_denied_host_gets_a_readable_refusal_and_no_lookup():
    async with gateway() as bench:
        response = await bench.get("/x", host="other.example.test")
        assert (response.status, response.reason) == (403, "not_allowed")
        assert "--allow other.example.test" in response.error
        assert bench.lookups == bench.dials == []
        row = await bench.row()
        assert (row["verdict"], row["host"], row["status"]) == ("deny", "other.example.test", 403)


async def test_a_deny_rule_can_set_its_status_and_be_quiet():
    async with gateway({**PUBLIC, "deny": [{"host": HOST, "status": 404, "quiet": True}]}) as bench:
        response = await bench.get()
        assert (response.status, response.reason, (await bench.row())["quiet"]) == (
            404,
            "denied_by_rule",
            True,
        )


async def test_every_request_on_a_connection_is_judged():
    async with gateway({"allow": [{"host": HOST, "methods": ["GET"]}]}) as bench:
        client = await bench.http1()
        statuses = [(await client.request(method)).status for method in ("GET", "DELETE", "GET")]
        overridden = await client.request("GET", "/", {"X-HTTP-Method-Override": "DELETE"})
        assert [*statuses, overridden.status] == [200, 403, 200, 403]
        assert (len(bench.requests), len(bench.dials)) == (2, 1)


@pytest.mark.parametrize(
    "head",
    [
        "GET / HTTP/1.1\r\nHost: open.example.test",
        f"GET / HTTP/1.1\r\nHost: {HOST}:8443",
        f"GET / HTTP/1.1\r\nHost: {HOST}@open.example.test",
        f"GET / HTTP/1.1\r\nHost: {HOST}\r\nHost: open.example.test",
        f"GET / HTTP/1.1\r\nHost: {HOST}\r\nHost: {HOST}",
        f"GET https://open.example.test/ HTTP/1.1\r\nHost: {HOST}",
        f"GET http://{HOST}/ HTTP/1.1\r\nHost: {HOST}",
        "GET / HTTP/1.1\r\nHost: \uff41pi.example.test",
        "GET / HTTP/1.0",
    ],
)
async def test_a_request_must_name_the_host_that_it_is_connected_to(head):
    async with gateway() as bench:
        client = await bench.http1()
        await client.send(f"{head}\r\nAuthorization: {bench.placeholder}\r\n\r\n".encode())
        assert (await client.response()).reason == "host_mismatch"
        assert bench.dials == []


async def test_the_server_name_and_the_authority_must_agree_too():
    async with gateway() as bench:
        client = await bench.http1(server_name="open.example.test")
        assert (await client.request()).reason == "host_mismatch"
        client = await bench.http2()
        for lie in ({":authority": "open.example.test"}, {":scheme": "http"}):
            assert (await client.request(headers=lie)).reason == "host_mismatch"
        assert bench.dials == []


async def test_another_spelling_of_a_host_is_the_same_host():
    async with gateway() as bench:
        client = Http1(await bench.secured("API.Example.TEST"), "Api.example.test.:443")
        assert (await client.request(headers=bench.bearer)).status == 200
        assert bench.lookups == [(await bench.row())["host"]] == [HOST]


@pytest.mark.parametrize(
    "answers",
    [
        ["10.0.0.5"],
        ["127.0.0.1"],
        ["100.64.0.1"],
        ["::1"],
        ["fd00::1"],
        ["::ffff:192.168.0.1"],
        ["64:ff9b::a00:1"],
        ["2002:a00:1::"],
        [PUBLIC_ADDRESS, "172.16.0.1"],
    ],
)
async def test_a_private_answer_is_refused_unless_the_rule_opens_it(answers):
    async with gateway({"allow": [HOST, {"host": "db.example.test", "private": True}]}) as bench:
        bench.answers = {HOST: answers, "db.example.test": answers}
        assert (await bench.get()).reason == "private_address"
        assert bench.dials == []
        assert (await bench.row())["verdict"] == "deny"
        assert (await bench.get(host="db.example.test")).status == 200
        assert bench.dials == [(str(ip_address(answers[0])), 443)]


@pytest.mark.parametrize(
    "address",
    ["169.254.169.254", "::ffff:169.254.169.254", "fd00:ec2::254", "100.100.100.200", "168.63.129.16"],
)
async def test_metadata_addresses_never_open(address):
    async with gateway({"allow": [{"host": HOST, "private": True}, "169.254.0.0/16"]}) as bench:
        bench.answers = {HOST: [address]}
        assert (await bench.get()).reason == "private_address"
        assert (await bench.get(host="169.254.169.254", port=80)).reason == "private_address"
        assert bench.dials == []


async def test_a_private_connection_is_not_reused_for_a_rule_that_does_not_open_it():
    policy = {"allow": [{"host": HOST, "paths": ["/inside"], "private": True}, HOST]}
    async with gateway(policy) as bench:
        bench.answers = {HOST: ["10.0.0.5"]}
        client = await bench.http1()
        assert [(await client.request("GET", path)).status for path in ("/inside", "/other")] == [200, 403]


async def test_a_denied_range_also_stops_names_that_resolve_into_it():
    async with gateway({**PUBLIC, "deny": ["93.184.0.0/16"]}) as bench:
        assert (await bench.get()).reason == "denied_by_rule"
        assert bench.dials == []


async def test_one_lookup_is_made_and_its_answers_are_tried_in_turn():
    async with gateway() as bench:
        bench.answers, bench.dead_addresses = {HOST: ["2606:2800::1", PUBLIC_ADDRESS]}, {"2606:2800::1"}
        assert (await bench.get()).status == 200
        assert (bench.lookups, bench.dials) == ([HOST], [("2606:2800::1", 443), (PUBLIC_ADDRESS, 443)])


async def test_an_unreachable_host_is_a_502():
    async with gateway() as bench:
        bench.dead_addresses = {PUBLIC_ADDRESS}
        response, row = await bench.get("/", bench.bearer), await bench.row()
        assert (response.status, response.reason) == (502, "upstream_failed")
        assert (row["verdict"], row["secrets"], row["status"]) == ("allow", [], 502)
        assert "refused" in row["error"]


async def test_connect_to_is_dialled_without_a_lookup_and_allows_nothing():
    upstream = {"connect_to": {"*.example.test": "127.0.0.1:8443"}}
    async with gateway({"allow": [HOST], "upstream": upstream}) as bench:
        assert (await bench.get(host="other.example.test")).reason == "not_allowed"
        assert (await bench.get()).status == 200
        assert (bench.lookups, bench.dials) == ([], [("127.0.0.1", 8443)])


@pytest.mark.parametrize(
    ("certificate", "words"),
    [
        ({"authority": trustme.CA()}, "issuer"),
        (
            {"not_before": datetime(2020, 1, 1, tzinfo=UTC), "not_after": datetime(2021, 1, 1, tzinfo=UTC)},
            "expired",
        ),
        ({"names": ("other.example.test",)}, "mismatch"),
    ],
)
async def test_an_upstream_with_a_bad_certificate_gets_no_request(certificate, words):
    async with gateway() as bench:
        bench.upstream_tls = pki.server_context(**certificate)
        response, row = await bench.get("/", bench.bearer), await bench.row()
        assert (response.status, response.reason, bench.requests) == (502, "upstream_tls", [])
        assert words in response.error
        assert (row["verdict"], row["secrets"]) == ("deny", [])


async def test_a_client_that_rejects_our_certificate_is_recorded():
    async with gateway() as bench:
        stream = trio.SSLStream(bench.dial(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), server_hostname=HOST)
        with pytest.raises(trio.BrokenResourceError):
            await stream.do_handshake()
        await stream.transport_stream.aclose()
        row = await bench.row()
        assert (row["kind"], row["reason"]) == ("tls", "client_tls")
        assert "SSL_CERT_FILE" in row["message"]


@pytest.mark.parametrize("greeting", [b"SSH-2.0-OpenSSH_9.2\r\n", b"\0\0\0\x08\x04\xd2\x16\x2f", b""])
@pytest.mark.parametrize("tls", [False, True])
async def test_what_is_not_http_goes_nowhere_even_in_public_mode(greeting, tls, monkeypatch):
    monkeypatch.setattr(limits, "SILENT_CLIENT_SECONDS", 0.2)
    async with gateway(PUBLIC) as bench:
        client = Raw(await bench.secured(HOST, 22) if tls else bench.dial(HOST, 22))
        await client.send(greeting or (b"\0" if tls else b""))
        assert await client.until_closed() == b""
        row = await bench.row()
        assert (row["kind"], row["port"], row["reason"], bench.dials) == (
            "tls" if tls else "tcp",
            22,
            "not_http",
            [],
        )


async def test_connect_opens_no_tunnel():
    async with gateway(PUBLIC) as bench:
        assert (await bench.get(f"{HOST}:443", method="CONNECT")).reason == "bad_request"
        assert bench.dials == []
