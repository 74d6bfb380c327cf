"""The owner's end of the relay, against the sidecar's real program on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from keyless.engines.attach import Attachment
from keyless.wires import relay_program
from keyless.wires.relay import RelayWire
from keyless.wires.relay_program import DATA, OPEN, PLACE, WINDOW, frame
from keyless_gateway.errors import Broken
from keyless_gateway.streams import SocketStream

# With no NAT here, a connection's original destination is the one that it has.
PROGRAM = f"""
import runpy, socket, sys
socket.socket.getsockopt = lambda sock, *_: bytes([0, 0, 1, 187, 198, 18, 0, 2])
listener, queries = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
runpy.run_path({relay_program.__file__!r})["Relay"](listener, queries).run()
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
        wire = RelayWire(Attachment(stream, b"", tty=True))
        try:
            with trio.fail_after(40):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(wire.run)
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
        assert (b"".join([chunk async for chunk in client]) == data, wire.streams) == (True, {})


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
        assert (len(stalled._buffer), sum(sent) < 64 * 1024**2) == (WINDOW, True)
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


def test_a_sidecar_that_overruns_its_window_is_not_believed():
    wire = RelayWire(None)
    wire.feed(frame(OPEN, 1, PLACE.pack(443, bytes(4))) + frame(DATA, 1, bytes(WINDOW)))
    with pytest.raises(ValueError, match="overrun"):
        wire.feed(frame(DATA, 1, b"x"))
