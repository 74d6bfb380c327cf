import pytest
import trio
from wsproto.events import TextMessage

from keyless_gateway.errors import SecretError
from tests.gateway.http import test_websocket
from tests.support.bench import BOUND, PUBLIC_ADDRESS, gateway
from tests.support.pki import HOST, KEY

OPEN = "open.example.test"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n"


async def open_stream(bench, host, headers=""):
    bench.replies_with(STREAM)
    client = await bench.http1(host)
    await client.send(f"GET /feed HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n".encode())
    await client.until(b"first")
    return client


@pytest.mark.parametrize(
    ("host", "policy", "reason"),
    [
        (OPEN, {}, "not_allowed"),
        (OPEN, {**BOUND, "deny": [{"host": OPEN, "paths": "/feed"}]}, "denied_by_rule"),
        (OPEN, {**BOUND, "deny": [PUBLIC_ADDRESS]}, "denied_by_rule"),
        (OPEN, {"secrets": {"TOKEN": {"to": OPEN}}}, "unscrubbable"),
        (OPEN, {**BOUND, "upstream": {"connect_to": {OPEN: "127.0.0.1:1"}}}, "upstream_failed"),
        (HOST, {"allow": [HOST]}, "not_allowed"),
        (HOST, {"allow": [HOST], "secrets": {"TOKEN": {"to": HOST, "phases": "verifier"}}}, "not_allowed"),
    ],
)
async def test_an_open_stream_that_the_new_policy_forbids_is_cut(host, policy, reason):
    async with gateway() as bench:
        client = await open_stream(bench, host, f"x-api-key: {bench.placeholder}\r\n" * (host == HOST))
        await bench.change(policy)
        assert not (await client.until_closed()).endswith(b"0\r\n\r\n")
        assert (await bench.row())["failure"] == reason


async def test_a_stream_that_is_still_allowed_goes_on():
    async with gateway() as bench:
        client = await open_stream(bench, OPEN)
        await bench.change({"allow": [OPEN]}, "verifier")
        await bench.upstreams[0].send(b"4\r\nlast\r\n0\r\n\r\n")
        await client.until(b"last\r\n0\r\n\r\n")
        bench.handler = bench.answer_all
        assert (await client.request()).status == 200
        assert [row["phase"] for row in await bench.rows(2)] == ["main", "verifier"]


async def test_a_change_during_the_dial_is_obeyed():
    async def connect(address, port):
        await bench.change({**BOUND, "deny": [PUBLIC_ADDRESS]})
        return await dial(address, port)

    async with gateway() as bench:
        dial, bench.connect = bench.connect, connect
        assert ((await bench.get(headers=bench.bearer)).reason, bench.requests) == ("denied_by_rule", [])


async def test_a_secret_that_left_the_policy_is_still_scrubbed_and_comes_back_the_same():
    async with gateway() as bench:
        placeholder = bench.placeholder
        await bench.change({"allow": [HOST]})
        bench.replies_with(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(KEY), KEY.encode()))
        assert (await bench.get()).body == placeholder.encode()
        await bench.change(BOUND)
        assert bench.placeholder == placeholder


async def test_a_missing_secret_keeps_the_old_policy():
    async with gateway() as bench:
        with pytest.raises(SecretError, match="OTHER"):
            await bench.change({"secrets": {"OTHER": {"to": OPEN}}})
        assert (await bench.get(headers=bench.bearer)).status == 200


async def test_a_secret_works_only_in_its_phases():
    policy = {"secrets": {"TOKEN": {"to": HOST, "phases": ["Verifier"]}}}
    async with gateway(policy) as bench:
        assert "main phase" in (await bench.get(headers=bench.bearer)).error
        assert (await bench.get()).reason == "not_allowed"
        await bench.change(policy, "verifier")
        assert (await bench.get(headers=bench.bearer)).status == 200


async def test_a_request_whose_lookup_is_held_is_judged_anew_and_whole():
    async def resolve(host):
        moved = {"to": OPEN, "from": {"env": "NEW"}}
        await bench.change({"allow": HOST, "secrets": {"TOKEN": moved}}, NEW="another-made-up-key")
        return await look_up(host)

    async with gateway({"secrets": {"TOKEN": {"to": HOST, "headers": "x-team-key"}}}) as bench:
        look_up, bench.resolve = bench.resolve, resolve
        assert (await bench.get(headers={"x-team-key": bench.placeholder})).status == 200
        assert (bench.requests[0].headers["x-team-key"], (await bench.row())["secrets"]) == (
            bench.placeholder,
            [],
        )


async def test_a_connection_that_an_old_authority_vouched_for_gets_no_key():
    async def connect(address, port):
        async def held(data):
            stream.send = send
            await bench.change({**BOUND, "upstream": {"ca": None}})
            await send(data)

        stream, bench.connect = await dial(address, port), dial
        send, stream.send = stream.send, held
        return stream

    async with gateway() as bench:
        dial, bench.connect = bench.connect, connect
        assert ((await bench.get(headers=bench.bearer)).reason, bench.requests) == ("upstream_tls", [])


async def test_a_websocket_ends_when_a_secret_that_it_sent_is_unbound():
    async def talk(server):
        await server.next()
        await bench.change({"allow": HOST})
        await trio.sleep_forever()

    async with gateway({"secrets": {"TOKEN": {"to": HOST, "in": "websocket"}}}) as bench:
        await (await test_websocket.connect(bench, talk)).send(TextMessage(bench.placeholder))
        assert (await bench.row())["failure"] == "not_allowed"


async def test_a_websocket_that_can_carry_a_key_ends_with_the_authority_that_vouched_for_it():
    async def talk(server):
        await server.next()
        await bench.change({**policy, "upstream": {"ca": None}})
        await trio.sleep_forever()

    async with gateway(policy := {"secrets": {"TOKEN": {"to": HOST, "in": "websocket"}}}) as bench:
        await (await test_websocket.connect(bench, talk)).send(TextMessage("hello"))
        assert (await bench.row())["failure"] == "upstream_failed"


async def test_a_response_is_cut_if_a_field_to_capture_came_after_its_request():
    def policy(*fields):
        return {"secrets": {"TOKEN": {"to": HOST, "capture": {"fields": list(fields), "to": HOST}}}}

    async def handler(peer):
        await peer.next_request()
        await bench.change(policy("access_token", "id_token"))
        await peer.respond(b'{"id_token": "made-up-issued-token"}')

    async with gateway(policy("access_token")) as bench:
        bench.handler = handler
        assert (await bench.get(headers=bench.bearer, method="POST")).reason == "unscrubbable"
