"""The owner's end of the relay, against the sidecar's real program on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from keyless.backends.relay import RelayWire
from keyless.guest.program.framing import DATA, OPEN, WINDOW, frame
from keyless.guest.program.sidecar import MOST_CONNECTIONS
from keyless_gateway.errors import Broken
from keyless_gateway.streams import SocketStream

# With no NAT here, a connection's original destination is the one that it has.
PROGRAM = """
import asyncio, socket, sys
from keyless.guest.program.relay import relay
socket.socket.getsockopt = lambda sock, *_: bytes([0, 0, 1, 187, 198, 18, 0, 2])
listener, queries = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
asyncio.run(relay(listener, queries))
"""


@asynccontextmanager
async def relay():
    async def connect():
        client = await trio.open_tcp_stream("127.0.0.1", listener.getsockname()[1])
        return client, (await wire.accept()).stream

    listener, queries, (near, far) = (
        socket.create_server(("127.0.0.1", 0)),
        socket.socket(type=socket.SOCK_DGRAM),
        socket.socketpair(),
    )
    queries.bind(("127.0.0.1", 0))
    passed = (listener.fileno(), queries.fileno())
    with (
        listener,
        queries,
        far,
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *map(str, passed)], stdin=far, stdout=far, pass_fds=passed
        ),
    ):
        stream = SocketStream(trio.socket.from_stdlib_socket(near))
        wire = RelayWire()
        try:
            with trio.fail_after(40):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(wire.multiplexer.run, stream)
                    yield wire, connect, nursery
                    nursery.cancel_scope.cancel()
        finally:
            stream.close()


async def test_half_close_survives_and_all_bytes_arrive_before_a_close():
    data = os.urandom(5 * WINDOW)
    async with relay() as (wire, connect, nursery):
        client, ours = await connect()
        await client.send_all(b"question")
        await client.send_eof()
        assert (await ours.receive(), await ours.receive()) == (b"question", b"")

        async def answer():
            await ours.send(data)
            ours.close()

        nursery.start_soon(answer)
        assert (b"".join([chunk async for chunk in client]) == data, wire.multiplexer.channels) == (True, {})


async def test_stalled_streams_hold_one_window_and_stall_no_other():
    async def flood(send):
        while True:
            await send(bytes(WINDOW))
            sent.append(WINDOW)

    sent = []
    async with relay() as (_, connect, nursery):
        stalled_client, stalled = await connect()
        nursery.start_soon(flood, stalled_client.send_all)
        nursery.start_soon(flood, stalled.send)
        await trio.testing.wait_all_tasks_blocked(0.3)
        assert (WINDOW // 2 < len(await stalled.receive()) <= WINDOW, sum(sent) < 64 * 1024**2) == (
            True,
            True,
        )
        client, ours = await connect()
        await ours.send(b"through")
        assert await client.receive_some() == b"through"


async def test_a_reset_is_an_error_on_either_side():
    async with relay() as (_, connect, _):
        client, ours = await connect()
        ours.close(reset=True)
        with pytest.raises(trio.BrokenResourceError):
            await client.receive_some()
        client, ours = await connect()
        SocketStream(client.socket).close(reset=True)
        with pytest.raises(Broken):
            await ours.receive()


def test_a_sidecar_that_overruns_its_window_or_its_count_is_not_believed():
    def opening(number):
        return frame(OPEN, number, b'{"address": "198.18.0.2", "port": 443}')

    with pytest.raises(ValueError, match="overrun"):
        RelayWire().multiplexer.feed(opening(1) + frame(DATA, 1, bytes(WINDOW // 2)) * 2)
    with pytest.raises(ValueError, match="not a connection"):
        RelayWire().multiplexer.feed(b"".join(map(opening, range(MOST_CONNECTIONS + 1))))
