import pytest
import trio.testing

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
        await bench.session.set_policy(bench.policy(policy), {})
        clock.jump(60)
        assert (await statuses(bench, 2), len(bench.requests)) == ([200, 429], 3)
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
            429,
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
