"""The wire for a local Linux engine: the gateway accepts on sockets inside the sandbox's own namespace."""

import os
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import trio

from keyless.backends.docker.attach import Attachment
from keyless.backends.docker.sidecar import failure, until_ended
from keyless.host.files import socket_address
from keyless.spec.errors import EngineError
from keyless_gateway import Incoming, Query, SocketStream, ungrouped

_SO_ORIGINAL_DST = 80
_SOCKADDR_IN = struct.Struct("!2xH4s8x")
_RETRY_SECONDS = 0.05
_START_SECONDS = 60


class HandoverWire:
    def __init__(self, connections: int, queries: int) -> None:
        self._connections = trio.socket.from_stdlib_socket(socket.socket(fileno=connections))
        self._queries = trio.socket.from_stdlib_socket(socket.socket(fileno=queries))

    async def accept(self) -> Incoming:
        while True:
            try:
                sock, source = await self._connections.accept()
            except OSError:  # out of descriptors: the connection waits in the backlog
                await trio.sleep(_RETRY_SECONDS)
                continue
            try:
                port, address = _SOCKADDR_IN.unpack(sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
            except OSError:
                sock.close()
            else:
                return Incoming(SocketStream(sock), socket.inet_ntoa(address), port, source)

    async def next_query(self) -> Query:
        message, sender = await self._queries.recvfrom(4096)

        async def reply(answer: bytes) -> None:
            with suppress(OSError):
                await self._queries.sendto(answer, sender)

        return Query(message, reply)

    def close(self) -> None:
        """The sockets keep the namespace alive for as long as they are open."""
        self._connections.close()
        self._queries.close()


class Handover:
    def __init__(self, folder: Path, listener: trio.socket.SocketType) -> None:
        self.folder = folder
        self._listener = listener

    async def receive(self, sidecar: Attachment) -> HandoverWire:
        async def report_failure() -> None:
            await until_ended(sidecar)
            raise failure(sidecar)

        with ungrouped(), trio.move_on_after(_START_SECONDS):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(report_failure)
                connection, _ = await self._listener.accept()
                with connection, socket.socket(fileno=os.dup(connection.fileno())) as plain:
                    await trio.lowlevel.wait_readable(connection)
                    _, descriptors, _, _ = socket.recv_fds(plain, 1, 2)
                if len(descriptors) == 2:
                    for descriptor in descriptors:
                        os.set_inheritable(descriptor, False)
                    nursery.cancel_scope.cancel()
                    return HandoverWire(*descriptors)
        raise EngineError(f"the sidecar did not hand over its sockets within {_START_SECONDS} seconds")


@contextmanager
def open_handover() -> Iterator[Handover]:
    """The sidecar has no capability to open a private socket. The parent folder, not mounted, guards it."""
    with tempfile.TemporaryDirectory(prefix="keyless-") as parent:
        folder = Path(parent, "handover")
        folder.mkdir()
        folder.chmod(0o711)
        with socket.socket(socket.AF_UNIX) as listener:
            with socket_address(folder / "socket") as address:
                listener.bind(address)
            (folder / "socket").chmod(0o666)
            listener.listen(1)
            with closing(trio.socket.from_stdlib_socket(listener)) as waiting:
                yield Handover(folder, waiting)
