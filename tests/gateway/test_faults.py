"""Errors deny: a fault in any step closes its own connection, is recorded, and disturbs no other."""

import errno
import os
from contextlib import suppress

import pytest
import trio

from keyless_gateway import dns, limits
from keyless_gateway.audit.reader import read_rows
from tests.support.bench import dns_query, gateway
from tests.support.peers import Message, Raw
from tests.support.pki import HOST, KEY
from tests.support.steps import AFTER_SENDING, BEFORE_SENDING

OPEN = "open.example.test"


def explode(*_, **__):
    raise RuntimeError(f"a bug whose message holds {KEY}")


async def attempt(bench):
    with suppress(trio.BrokenResourceError):
        return await bench.get("/", bench.bearer)
    return Message()


@pytest.mark.parametrize("step", BEFORE_SENDING + AFTER_SENDING)
async def test_a_fault_in_any_step_denies(step, monkeypatch):
    async with gateway() as bench:
        bystander = await bench.http1(OPEN)
        await bystander.request()
        bench.replies_with(f"HTTP/1.1 200 OK\r\nX: {KEY}\r\nContent-Length: 40\r\n\r\n{KEY}".encode())
        with monkeypatch.context() as patch:
            patch.setattr(step, explode)
            response = await attempt(bench)
            while "internal_error" not in bench.session.log.path.read_text():
                await trio.sleep(0.005)
        assert not response.complete
        assert KEY not in repr(response)
        assert sum(request.complete for request in bench.requests) == 1 + (step in AFTER_SENDING)
        assert (await bystander.request()).status == 200


async def test_a_fault_in_a_lookup_gives_no_address(monkeypatch):
    async with gateway() as bench:
        monkeypatch.setattr("keyless_policies.decide.Judge.decide_host", explode)
        assert dns.answer(bench.session, dns_query(HOST))[3] & 15 == 2
        assert [row["reason"] for row in read_rows(bench.session.log.path)] == ["internal_error"]


async def test_the_record_is_written_before_anything_leaves():
    async with gateway() as bench:
        resolve, on_record = bench.resolve, []

        async def spy(host):
            on_record.extend(row for row in read_rows(bench.session.log.path) if row["kind"] == "http")
            return await resolve(host)

        bench.resolve = spy
        await bench.get("/planned", bench.bearer)
        assert [(row["path"], row["secrets"], row["status"]) for row in on_record] == [
            ("/planned", ["TOKEN"], None)
        ]


async def test_nothing_is_sent_while_the_log_cannot_be_written(monkeypatch):
    def nearly_full(descriptor, data):
        if descriptor != bench.session.log._fd:
            return write(descriptor, data)
        if len(data) < 50:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:40])

    write = os.write
    async with gateway() as bench:
        client = await bench.http1()
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", nearly_full)
            response = await client.request("GET", "/lost", bench.bearer)
            assert (response.status, response.reason, bench.dials, bench.lookups) == (
                503,
                "audit_failed",
                [],
                [],
            )
            assert dns.answer(bench.session, dns_query("new.example.test"))[3] & 15 == 2
        assert (await client.request("GET", "/after")).status == 200
        assert (await bench.row())["path"] == "/after"


async def test_connections_and_requests_past_their_limits_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 1)
    monkeypatch.setattr(limits, "EXCHANGES", 2)
    async with gateway() as bench:
        bench.handler = lambda peer: trio.sleep_forever()
        client = await bench.http2()
        streams = [client.start() for _ in range(3)]
        await client.pump(lambda: any(client.messages[each].complete for each in streams))
        assert [client.messages[each].status for each in streams].count(429) == 1
        assert await Raw(bench.dial()).until_closed() == b""
        assert [row["reason"] for row in await bench.rows(2)].count("limit_reached") == 2
