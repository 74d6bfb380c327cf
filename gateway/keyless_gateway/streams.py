"""Byte streams: what a wire hands the gateway, and what the gateway dials."""

import os
import re
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import trio

from keyless_gateway import limits
from keyless_gateway.errors import Broken

_SMALL_READ_BYTES = 16 * limits.KIB
_HEAD_END = re.compile(rb"\n\r?\n")


class ByteStream(Protocol):
    """`receive` and `send` raise Broken. One task may receive while another sends."""

    async def receive(self) -> bytes:
        """The next bytes, or none at the end."""

    async def send(self, data: bytes) -> None: ...

    async def send_eof(self) -> None: ...

    def close(self, *, reset: bool = False) -> None:
        """With `reset`, the other end sees an error in place of a clean end."""


class SocketStream:
    """It calls the socket directly. trio's own methods give up a turn of the loop for every call."""

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        self._may_have_more = True
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(self) -> bytes:
        try:
            await (
                trio.lowlevel.checkpoint()
                if self._may_have_more
                else self._ready(trio.lowlevel.wait_readable)
            )
            while True:
                try:
                    data = os.read(self._socket.fileno(), limits.READ_BYTES)
                except BlockingIOError:
                    await self._ready(trio.lowlevel.wait_readable)
                else:
                    self._may_have_more = len(data) > _SMALL_READ_BYTES
                    return data
        except (OSError, trio.ClosedResourceError) as error:
            raise Broken("the connection was reset") from error

    async def send(self, data: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        try:
            while rest:
                try:
                    rest = rest[os.write(self._socket.fileno(), rest) :]
                except BlockingIOError:
                    await self._ready(trio.lowlevel.wait_writable)
        except (OSError, trio.ClosedResourceError) as error:
            raise Broken("the connection was reset") from error

    def _ready(self, wait: Callable[[int], Awaitable[None]]) -> Awaitable[None]:
        if (descriptor := self._socket.fileno()) < 0:
            raise trio.ClosedResourceError
        return wait(descriptor)

    async def send_eof(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool = False) -> None:
        if reset:
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()


class Prefixed:
    """A stream, with bytes that were read from it too early put back."""

    def __init__(self, start: bytes, stream: ByteStream) -> None:
        self.send, self.send_eof, self.close = stream.send, stream.send_eof, stream.close
        self._start = start
        self._stream = stream

    async def receive(self) -> bytes:
        start, self._start = self._start, b""
        return start or await self._stream.receive()


async def receive_head(stream: ByteStream) -> tuple[bytes, bytes]:
    """An HTTP/1 head with its blank line, and what came after it. Raises Broken."""
    received = bytearray()
    while not (end := _HEAD_END.search(received, 0, limits.HEAD_BYTES)):
        if len(received) > limits.HEAD_BYTES or not (data := await stream.receive()):
            raise Broken("no whole HTTP head came")
        received += data
    return bytes(received[: end.end()]), bytes(received[end.end() :])
