"""Byte streams: what a wire hands the gateway, and what the gateway dials."""

import socket
import struct
from contextlib import suppress
from typing import Protocol

import trio

from keyless_gateway import limits
from keyless_gateway.errors import Broken


class ByteStream(Protocol):
    """`receive` and `send` raise Broken. One task may receive while another sends."""

    async def receive(self) -> bytes:
        """The next bytes, or none at the end."""

    async def send(self, data: bytes) -> None: ...

    async def send_eof(self) -> None: ...

    def close(self, *, reset: bool = False) -> None:
        """With `reset`, the other end sees an error in place of a clean end."""


class SocketStream:
    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(self) -> bytes:
        try:
            return await self._socket.recv(limits.READ_BYTES)
        except (OSError, trio.ClosedResourceError) as error:
            raise Broken("the connection was reset") from error

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[await self._socket.send(rest) :]
        except (OSError, trio.ClosedResourceError) as error:
            raise Broken("the connection was reset") from error

    async def send_eof(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool = False) -> None:
        if reset:
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()
