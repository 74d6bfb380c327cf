"""Opens a sandbox's ports on the host's loopback."""

import errno
import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import trio

from keyless.guest.client import Guest
from keyless.host.background import Background
from keyless.spec.errors import SandboxLost, UsageError
from keyless_gateway import Broken, ByteStream, SessionHandle, SocketStream

_MOST_CONNECTIONS = 512
_RETRY_SECONDS = 0.05


@dataclass
class Ports:
    guest: Guest
    session: SessionHandle
    background: Background
    host_ports: Collection[int]
    on_visit: Callable[[], None]
    is_on_host: bool  # as under unsafe-local, where a port needs no publishing
    published: dict[int, int] = field(default_factory=dict)  # by the host's port
    _slots: trio.Semaphore = field(default_factory=lambda: trio.Semaphore(_MOST_CONNECTIONS))

    def publish(self, port: int, host_port: int | None) -> int:
        """Returns the host's port: with none asked for, the same one if that is free."""
        self.guest.check_alive()
        if port in self.host_ports:
            raise UsageError(f"localhost:{port} inside already leads to the host, so it cannot be published")
        for known, inside in self.published.items():
            if inside == port and host_port in (None, known):
                return known
        if self.is_on_host and host_port in (None, port):
            return port
        try:
            listeners = _listen(port if host_port is None else host_port)
        except OSError as error:
            if host_port:
                raise UsageError(
                    f"cannot open port {host_port} on the host: {error.strerror}. Choose another, or 0:{port} for any"
                ) from None
            listeners = _listen(0)
        self.published[chosen := listeners[0].getsockname()[1]] = port
        for listener in listeners:
            self.background.start(self._serve, trio.socket.from_stdlib_socket(listener), port, chosen)
        return int(chosen)

    async def _serve(self, listener: trio.socket.SocketType, port: int, host_port: int) -> None:
        async def carry(visitor: SocketStream) -> None:
            try:
                await self.session.carry_in(visitor, partial(self._connect, port), port, host_port)
            finally:
                self._slots.release()

        with listener:
            async with trio.open_nursery() as nursery:
                while True:
                    try:
                        visitor = SocketStream((await listener.accept())[0])
                    except OSError:  # out of descriptors: the connection waits in the backlog
                        await trio.sleep(_RETRY_SECONDS)
                        continue
                    await self._slots.acquire()
                    self.on_visit()
                    nursery.start_soon(carry, visitor)

    async def _connect(self, port: int) -> ByteStream:
        try:
            return await self.guest.connect(port)
        except SandboxLost as error:
            raise Broken(str(error)) from None


def _listen(port: int) -> list[socket.socket]:
    """On both addresses, so that `localhost` cannot lead to another server."""
    with ExitStack() as undoing:
        listeners = [undoing.enter_context(socket.create_server(("127.0.0.1", port), backlog=1024))]
        try:
            place = ("::1", listeners[0].getsockname()[1])
            listeners.append(socket.create_server(place, family=socket.AF_INET6, backlog=1024))
        except OSError as error:
            if port and error.errno == errno.EADDRINUSE:
                raise
        undoing.pop_all()
    return listeners
