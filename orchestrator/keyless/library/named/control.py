"""The owner's side of a sandbox's socket. Each connection carries one request."""

import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import trio

from keyless.guest.multiplexer import TrioMultiplexer
from keyless.guest.program.framing import ANSWER, ERRORS, Channel
from keyless.host.files import socket_address
from keyless.library.named.failures import describe_error
from keyless.sandbox.live import LiveSandbox
from keyless.spec.command import Command
from keyless.spec.errors import SandboxLost
from keyless_gateway import Broken, SocketStream, fault, now, ungrouped
from keyless_policies import transfer
from keyless_policies.errors import KeylessError

_RETRY_SECONDS = 0.05


@contextmanager
def listening(path: Path) -> Iterator[trio.socket.SocketType]:
    """Only the user can enter the socket's folder."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        listener.bind(address)
    listener.listen(1024)
    try:
        with trio.socket.from_stdlib_socket(listener) as waiting:
            yield waiting
    finally:
        path.unlink(missing_ok=True)


class Control:
    def __init__(self, sandbox: LiveSandbox, stop: Callable[[], None], remember: Callable[[], None]) -> None:
        self._sandbox = sandbox
        self._stop = stop
        self._remember = remember
        self._started = now()

    async def serve(self, listener: trio.socket.SocketType) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    nursery.start_soon(self._attend, SocketStream((await listener.accept())[0]))
                except OSError:  # out of descriptors
                    await trio.sleep(_RETRY_SECONDS)

    async def _attend(self, stream: SocketStream) -> None:
        """A caller that hangs up has cancelled its request."""
        with closing(stream):
            async with trio.open_nursery() as nursery:
                await TrioMultiplexer(
                    lambda channel, request: nursery.start_soon(self._answer, channel, request)
                ).run(stream)
                nursery.cancel_scope.cancel()

    async def _answer(self, channel: Channel, request: dict[str, Any]) -> None:
        with closing(channel), suppress(Broken):
            try:
                if request.pop("run") not in (None, self._sandbox.run_id):
                    raise SandboxLost("the sandbox was stopped, and has been started anew: acquire it again")
                with ungrouped():
                    answer = {"result": await self._carry_out(channel, request.pop("do"), request)}
            except KeylessError as error:
                answer = describe_error(error)
            except Exception as error:
                answer = describe_error(KeylessError(fault(error).message))
            await channel.send(json.dumps(answer).encode(), ANSWER)

    async def _carry_out(self, channel: Channel, call: str, request: dict[str, Any]) -> object:
        sandbox = self._sandbox
        match call:
            case "exec":
                return await self._exec(channel, Command(**request))
            case (
                "list_dir"
                | "copy_in"
                | "copy_out"
                | "egress"
                | "catch_up"
                | "publish"
                | "agent_command"
                | "asks"
                | "answer"
                | "allow"
            ):
                return await getattr(sandbox, call)(**request)
            case "read_file":
                await channel.send(await sandbox.read_file(**request))
            case "write_file":
                await sandbox.write_file(
                    content=b"".join([each async for each in _Input(channel)]), **request
                )
            case "set_policy":
                await sandbox.set_policy(transfer.from_data(request["policy"]), request["phase"])
                self._remember()
            case "about":
                return self._about(request["touch"])
            case "stop":
                self._stop()
        return None

    def _about(self, touch: bool) -> dict[str, Any]:
        sandbox = self._sandbox
        if touch:
            sandbox.touch()
        return {
            "run": sandbox.run_id,
            "name": sandbox.plan.name,
            "owner": os.getpid(),
            "started": self._started,
            "command": list(sandbox.plan.command),
            "ports": {str(host_port): port for host_port, port in sandbox.ports.published.items()},
            "services": {
                name: {"output": str(each.log), "exit_code": each.code}
                for name, each in sandbox.services.items()
            },
            "policy": transfer.to_data(sandbox.asked_policy),
            "settings": sandbox.plan.settings.model_dump(mode="json", by_alias=True),
        }

    async def _exec(self, channel: Channel, command: Command) -> object:
        async def listen() -> None:
            while True:
                note = await channel.next_note()
                await (
                    process.signal(note["signal"]) if "signal" in note else process.resize(*note["resize"])
                )

        process = self._sandbox.process(command)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            ending = await process.run(_Input(channel), channel.send, partial(channel.send, kind=ERRORS))
            nursery.cancel_scope.cancel()
        return asdict(ending)


@dataclass
class _Input:
    channel: Channel

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if data := await self.channel.receive():
            return data
        raise StopAsyncIteration
