from contextlib import suppress

import pytest
import trio.testing
from wsproto.events import TextMessage

from keyless_gateway import limits
from tests.gateway.http.test_websocket import connect
from tests.support.bench import gateway
from tests.support.pki import HOST, KEY


@pytest.fixture
def clock():
    return trio.testing.MockClock(rate=1)


async def statuses(bench, count, **options):
    return [(await bench.get(**options)).status for _ in range(count)]


async def test_limits_count_by_the_minute_and_in_all_and_survive_a_reload(clock):
    policy = {"allow": ["*.example.test", {"host": HOST, "limit": {"per_minute": 2, "total": 3}}]}
    async with gateway(policy, patience=1000) as bench:
        assert await statuses(bench, 3) == [200, 200, 429]
        assert 0 < int((await bench.get()).headers["retry-after"]) <= 60
        await bench.change(policy)
        clock.jump(60)
        assert (await statuses(bench, 2), len(bench.requests)) == ([200, 403], 3)
        assert await statuses(bench, 1, host="open.example.test") == [200]
    async with gateway(policy) as other:
        assert await statuses(other, 1) == [200]


async def test_a_limit_on_a_binding_counts_uses_of_the_secret():
    async with gateway(
        {"allow": HOST, "secrets": {"TOKEN": {"to": {"host": HOST, "limit": {"total": 1}}}}}
    ) as bench:
        assert await statuses(bench, 2) + await statuses(bench, 2, headers=bench.bearer) == [
            200,
            200,
            200,
            403,
        ]


@pytest.mark.parametrize("version", ["http1", "http2"])
async def test_a_reply_that_is_silent_for_half_an_hour_is_not_cut(clock, version):
    async def handler(peer):
        await peer.next_request()
        for part in (
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
            b"%x\r\n%b\r\n0\r\n\r\n" % (len(KEY), KEY.encode()),
        ):
            await trio.testing.wait_all_tasks_blocked(0.05)
            clock.jump(31 * 60)
            await trio.testing.wait_all_tasks_blocked(0.05)
            await peer.send(part)

    async with gateway(patience=10_000) as bench:
        bench.handler = handler
        response = await (await getattr(bench, version)()).request(headers=bench.bearer)
        assert (response.complete, response.body.decode()) == (True, bench.placeholder)


@pytest.mark.parametrize("allow", [[], [HOST]])
async def test_each_secret_has_its_own_count(allow):
    limited = {"to": {"host": HOST, "limit": {"total": 2}}}
    policy = {"allow": allow, "secrets": {"TOKEN": limited, "OTHER": limited}}
    async with gateway(policy, environ={"OTHER": KEY[::-1]}) as bench:
        one, other = ({"x-api-key": bench.handle.placeholders[name]} for name in ("TOKEN", "OTHER"))
        got = [(await bench.get(headers=each)).status for each in (one, one, other, one, other, other)]
        assert got == [200, 200, 200, 403, 200, 403]


async def test_a_swap_in_a_websocket_message_counts():
    async def talk(server):
        with suppress(Exception):
            while True:
                heard.append((await server.next()).data)

    heard, secret = [], {"to": {"host": HOST, "limit": {"total": 2}}, "in": "websocket"}
    async with gateway({"secrets": {"TOKEN": secret}}) as bench:
        client = await connect(bench, talk)
        for text in (bench.placeholder, "plain", bench.placeholder):
            await client.send(TextMessage(text))
        while len(heard) < 3:
            await trio.sleep(0.005)
        await client.send(TextMessage(bench.placeholder))
        assert ((await bench.row())["failure"], heard) == ("limit_reached", [KEY, "plain", KEY])


async def test_a_limit_that_comes_during_the_dial_counts_the_request_once():
    async def reloading(address, port):
        bench.connect = dial
        await bench.change(
            {
                "allow": [
                    {"host": HOST, "limit": {"total": 2}},
                    {"host": HOST, "paths": "/", "limit": {"total": 2}},
                ]
            }
        )
        return await dial(address, port)

    async with gateway({"allow": {"host": HOST, "limit": {"total": 2}}}) as bench:
        dial, bench.connect = bench.connect, reloading
        assert await statuses(bench, 3) == [200, 200, 403]


@pytest.mark.parametrize(
    ("limit", "request_options", "status", "may_pass"),
    [
        ({"per_minute": 1}, {}, 429, True),
        ({"total": 1}, {}, 403, False),
        ({"total": 1, "per_minute": 1}, {}, 403, False),
        ({"total": 9}, {"target": "/" + "a" * limits.PATH_BYTES}, 414, False),
        ({"total": 9}, {"headers": {"a": "b" * limits.HEAD_BYTES}}, 431, False),
        ({"total": 9}, {"host": "other.example.test"}, 403, False),
    ],
)
async def test_only_a_refusal_that_can_pass_is_one_that_clients_retry(
    limit, request_options, status, may_pass
):
    async with gateway({"allow": {"host": HOST, "limit": limit}}) as bench:
        await bench.get()
        response = await bench.get(**request_options)
        assert (response.status, response.headers.get("x-should-retry")) == (
            status,
            None if may_pass else "false",
        )
