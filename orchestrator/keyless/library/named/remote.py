"""Another process's sandbox, reached through its owner's socket."""

import json
import sys
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import trio

from keyless.guest.multiplexer import ChannelProcess, TrioMultiplexer, send_input
from keyless.guest.program.framing import ANSWER, DATA, Channel
from keyless.host.files import socket_address
from keyless.library.named.failures import raise_if_error
from keyless.spec.command import Capture, Command, Exit, Process, Sink, chunks_of
from keyless.spec.errors import SandboxLost, UsageError
from keyless_gateway import Broken, Row, SocketStream, ungrouped
from keyless_policies import transfer
from keyless_policies.additions import Addition
from keyless_policies.model import Policy


class RemoteSandbox:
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

    async def agent_command(self, prompt: str | None, choices: Mapping[str, Any]) -> tuple[list[str], str]:
        argv, note = (await self._ask("agent_command", prompt=prompt, choices=choices))[0]
        return argv, note

    async def publish(self, port: int, host_port: int | None) -> int:
        return int((await self._ask("publish", port=port, host_port=host_port))[0])

    async def egress(self) -> list[Row]:
        return list((await self._ask("egress"))[0])

    async def asks(self) -> list[dict[str, Any]]:
        with suppress(SandboxLost):
            return list((await self._ask("asks"))[0])
        return []

    async def answer(self, ask: str, *, allows: bool, always: bool, by: str) -> bool:
        with suppress(SandboxLost):
            return bool((await self._ask("answer", ask=ask, allows=allows, always=always, by=by))[0])
        return False

    async def allow(self, additions: Sequence[Addition]) -> None:
        await self._ask("allow", additions=additions)

    async def about(self, *, touch: bool = False) -> dict[str, Any] | None:
        """None if it is not running."""
        with suppress(SandboxLost):
            about: dict[str, Any] = (await self._ask("about", touch=touch))[0]
            self._run = about["run"]
            return about
        return None

    async def catch_up(self, saves_changes: bool = False) -> None:
        with suppress(SandboxLost):
            await self._ask("catch_up", saves_changes=saves_changes)

    async def stop(self) -> None:
        with suppress(SandboxLost):
            await self._ask("stop")

    async def call(
        self,
        request: dict[str, Any],
        stdin: AsyncIterable[bytes] | None,
        stdout: Sink,
        stderr: Sink,
        opened: Callable[[Channel], None] = lambda channel: None,
    ) -> Any:
        lost = SandboxLost("the sandbox is not running: it was stopped, or its owner has ended")
        multiplexer, answer = TrioMultiplexer(), bytearray()
        try:
            opened(channel := multiplexer.open({**request, "run": self._run}))
        except ValueError as error:
            raise UsageError(f"the request cannot be sent: {error}") from None
        try:
            with socket_address(self._socket) as address:
                stream = SocketStream((await trio.open_unix_socket(address)).socket)
        except (FileNotFoundError, ConnectionError):
            raise lost from None
        try:
            with closing(stream), ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(multiplexer.run, stream)
                    nursery.start_soon(send_input, channel, stdin) if stdin else await channel.send_eof()
                    while piece := await channel.next_piece():
                        kind, data = piece
                        answer.extend(data) if kind == ANSWER else await (stdout if kind == DATA else stderr)(
                            data
                        )
                    nursery.cancel_scope.cancel()
            raise_if_error(parsed := json.loads(answer))
        except (Broken, json.JSONDecodeError):
            raise lost from None
        return parsed["result"]

    async def _ask(self, call: str, body: bytes = b"", **arguments: object) -> tuple[Any, bytes]:
        output = Capture(sys.maxsize)
        result = await self.call({"do": call, **arguments}, chunks_of(body) if body else None, output, output)
        return result, bytes(output.data)


class _RemoteProcess(ChannelProcess):
    def __init__(self, sandbox: RemoteSandbox, command: Command) -> None:
        super().__init__()
        self._call = partial(sandbox.call, {"do": "exec", **asdict(command)})

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        return Exit(**await self._call(stdin, stdout, stderr, self._attach))
