"""A named sandbox, reached through its owner's socket."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import trio

from keyless.errors import SandboxLost
from keyless.hostfiles import socket_address
from keyless.named.messages import Head, Line, raise_if_error
from keyless.sandbox.command import Command, Exit, Process, Sink
from keyless_gateway import Broken, Row, SocketStream, ungrouped
from keyless_policies import transfer
from keyless_policies.model import Policy


class Remote:
    """Once it has been told of a run, it reaches only that one: a later one may have another policy."""

    def __init__(self, socket: Path, run: str | None = None) -> None:
        self._socket = socket
        self._run = run

    def process(self, command: Command) -> Process:
        return _RemoteProcess(self, command)

    async def read_file(self, path: str, user: str | None, limit: int) -> bytes:
        return (await self._ask("read_file", path=path, user=user, limit=limit))[1]

    async def write_file(self, path: str, content: bytes, user: str | None) -> None:
        await self._ask("write_file", content, path=path, user=user)

    async def list_dir(self, path: str, user: str | None) -> list[str]:
        return list((await self._ask("list_dir", path=path, user=user))[0])

    async def copy_in(self, source: str, destination: str) -> None:
        await self._ask("copy_in", source=source, destination=destination)

    async def copy_out(self, source: str, destination: str) -> list[str]:
        return list((await self._ask("copy_out", source=source, destination=destination))[0])

    async def set_policy(self, policy: Policy, phase: str | None) -> None:
        await self._ask("set_policy", policy=transfer.to_data(policy), phase=phase)

    async def egress(self) -> list[Row]:
        return list((await self._ask("egress"))[0])

    async def about(self, *, touch: bool = False) -> Head | None:
        """None if it is not running."""
        with suppress(SandboxLost):
            about: Head = (await self._ask("about", touch=touch))[0]
            self._run = about["run"]
            return about
        return None

    async def stop(self) -> None:
        with suppress(SandboxLost):
            await self._ask("stop")

    @asynccontextmanager
    async def request(self, head: Head, body: bytes = b"") -> AsyncIterator[Line]:
        lost = SandboxLost("the sandbox is not running: it was stopped, or its owner has ended")
        try:
            with socket_address(self._socket) as address:
                line = Line(SocketStream((await trio.open_unix_socket(address)).socket))
        except (FileNotFoundError, ConnectionError):
            raise lost from None
        try:
            with closing(line), ungrouped():
                await line.send({**head, "run": self._run}, body)
                yield line
        except Broken:
            raise lost from None

    async def _ask(self, request: str, body: bytes = b"", **arguments: object) -> tuple[Any, bytes]:
        async with self.request({"do": request, **arguments}, body) as line:
            head, body = await line.receive()
        raise_if_error(head)
        return head["result"], body


class _RemoteProcess:
    def __init__(self, remote: Remote, command: Command) -> None:
        self._remote = remote
        self._command = command
        self._connected = trio.Event()
        self._line: Line | None = None

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        pieces = None if stdin is None else aiter(stdin)

        async def feed() -> None:
            assert pieces
            await self._tell({}, await anext(pieces, b""))

        request = {"do": "exec", "command": asdict(self._command), "has_stdin": stdin is not None}
        async with self._remote.request(request) as self._line, trio.open_nursery() as nursery:
            self._connected.set()
            while True:
                head, body = await self._line.receive()
                if "stream" in head:
                    await (stdout if head["stream"] == "stdout" else stderr)(body)
                elif "wants" in head:
                    nursery.start_soon(feed)
                else:
                    break
            nursery.cancel_scope.cancel()
        raise_if_error(head)
        return Exit(**head["result"])

    async def signal(self, name: str) -> None:
        await self._tell({"signal": name})

    async def resize(self, rows: int, columns: int) -> None:
        await self._tell({"resize": [rows, columns]})

    async def _tell(self, head: Head, body: bytes = b"") -> None:
        await self._connected.wait()
        assert self._line
        with suppress(Broken):  # the command has ended
            await self._line.send(head, body)
