"""A `ttl` command, run for real. It gives its first value at once, and each later one when the test lets it."""

import os
from pathlib import Path

import pytest
import trio

from keyless_gateway import limits
from tests.support.bench import gateway
from tests.support.pki import HOST, KEY

SCRIPT = """
if [ -e started ]; then
    sleep 600 >/dev/null & echo $$ $! >>attempts
    setsid sleep 600 >/dev/null & echo $! >>attempts
    until [ -e go ]; do sleep 0.01; done
    kill $(tail -n 2 attempts | tr '\n' ' ' | cut -d' ' -f2,3); echo renewed-made-up-value
else
    touch started; echo first-made-up-value
fi
"""


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("attempts").touch()
    return {"secrets": {"TOKEN": {"to": HOST, "from": {"command": ["sh", "-c", SCRIPT], "ttl": 0.001}}}}


def started():
    return list(map(int, Path("attempts").read_text().split()))


async def until(condition):
    while not condition():
        await trio.sleep(0.005)


def is_gone(pid):
    return not os.path.exists(f"/proc/{pid}/cwd")  # noqa: PTH110


async def waiting_requests(bench, count):
    await trio.sleep(0.002)
    clients = [await bench.http1() for _ in range(count)]
    for client in clients:
        await client.send(
            f"GET / HTTP/1.1\r\nHost: {HOST}\r\nx-api-key: {bench.placeholder}\r\n\r\n".encode()
        )
    await until(lambda: len(bench.session.passages) == count and len(started()) == 3)
    return clients


async def test_one_attempt_that_hangs_fails_all_and_leaves_nothing(policy, monkeypatch):
    async with gateway(policy) as bench:
        monkeypatch.setattr(limits, "SECRET_COMMAND_SECONDS", 2)
        clients = await waiting_requests(bench, 3)
        assert [(await client.response()).reason for client in clients] == ["secret_unavailable"] * 3
        await until(lambda: all(map(is_gone, started())))
        assert len(started()) == 3


async def test_an_attempt_outlasts_the_request_that_began_it(policy):
    async with gateway(policy) as bench:
        *gone, staying = await waiting_requests(bench, 3)
        for client in gone:
            await client.stream.transport_stream.aclose()
        await until(lambda: len(bench.session.passages) == 1)
        Path("go").touch()
        assert (await staying.response()).status == 200
        assert ([each.headers["x-api-key"] for each in bench.requests], len(started())) == (
            ["renewed-made-up-value"],
            3,
        )


async def test_a_new_source_ends_the_attempt_and_serves_those_that_wait(policy):
    async with gateway(policy) as bench:
        (client,) = await waiting_requests(bench, 1)
        await bench.change({"secrets": {"TOKEN": {"to": HOST}}})
        assert ((await client.response()).status, bench.requests[0].headers["x-api-key"]) == (200, KEY)
        await until(lambda: all(map(is_gone, started())))


async def test_a_result_that_comes_after_a_new_source_is_dropped(policy):
    async with gateway(policy) as bench:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bench.session.vault.renew, "TOKEN")
            await until(lambda: len(started()) == 3)
            await bench.change({"secrets": {"TOKEN": {"to": "open.example.test"}}})
            Path("go").touch()
        await bench.get(headers=bench.bearer, host="open.example.test")
        assert bench.requests[0].headers["authorization"] == f"Bearer {KEY}"


async def test_the_newest_values_stay_scrubbed_past_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_VALUES", 4)
    source = {"command": ["cat", "/proc/sys/kernel/random/uuid"], "ttl": 0.0001}
    async with gateway({"secrets": {"TOKEN": {"to": HOST, "from": source}}}) as bench:
        for _ in range(12):
            await bench.get(headers=bench.bearer)
        scrubber, sent = (
            bench.session.vault.scrubber,
            [each.headers["authorization"] for each in bench.requests],
        )
        assert (scrubber.scrub(" ".join(sent[-3:]).encode())[1], len(scrubber.needles) <= 4) == (3, True)
