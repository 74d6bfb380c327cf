"""Carries a TCP connection over a channel: for the relay, and to the sandbox's own ports."""

import asyncio
import socket
import struct
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from .framing import CHUNK_BYTES, RESET, Channel
from .loop import Broken, cancel, start


async def carry(sock: socket.socket, channel: Channel) -> None:
    """It lasts until the owner lets go, so that opening and resetting cannot outrun the owner."""
    loop = asyncio.get_running_loop()

    async def up() -> None:
        while data := await loop.sock_recv(sock, CHUNK_BYTES):
            await channel.send(data)
        await channel.send_eof()

    async def down() -> None:
        while data := await channel.receive():
            await loop.sock_sendall(sock, data)
        sock.shutdown(socket.SHUT_WR)

    async def reported(work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except OSError:
            channel.tell(RESET)
        except Broken:
            pass

    with sock:
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        upward, downward = start(reported(up())), start(reported(down()))
        await channel.until_closed()
        if channel.is_reset:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else:
            await downward
        await cancel(upward, downward)
    channel.close()


async def connect(channel: Channel, port: int) -> None:
    """A server that listens on `localhost` may have taken either address."""
    errors = []
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        try:
            with socket.socket(family) as sock:
                sock.setblocking(False)
                await asyncio.get_running_loop().sock_connect(sock, (address, port))
                channel.note()
                return await carry(sock, channel)
        except OSError as error:
            errors.append(error)
    raise errors[0]
