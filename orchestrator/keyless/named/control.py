"""The owner's side of a named sandbox's socket. Each connection carries one request."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import trio

from keyless.errors import SandboxLost
from keyless.hostfiles import socket_address
from keyless.named.messages import Head, Line, describe_error
from keyless.sandbox.command import Command
from keyless.sandbox.live import LiveSandbox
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
                    nursery.start_soon(self._answer, Line(SocketStream((await listener.accept())[0])))
                except OSError:  # out of descriptors
                    await trio.sleep(_RETRY_SECONDS)

    async def _answer(self, line: Line) -> None:
        with closing(line), suppress(Broken):
            head, body = await line.receive()
            try:
                if head.pop("run") not in (None, self._sandbox.run_id):
                    raise SandboxLost("the sandbox was stopped, and has been started anew: acquire it again")
                with ungrouped():
                    result = await self._carry_out(line, head.pop("do"), head, body)
            except Broken:
                return
            except KeylessError as error:
                await line.send(describe_error(error))
            except Exception as error:
                await line.send(describe_error(KeylessError(fault(error).message)))
            else:
                await (
                    line.send({"result": None}, result)
                    if isinstance(result, bytes)
                    else line.send({"result": result})
                )

    async def _carry_out(self, line: Line, request: str, head: Head, body: bytes) -> object:
        sandbox = self._sandbox
        match request:
            case "exec":
                return await self._exec(line, Command(**head["command"]), head["has_stdin"])
            case "read_file" | "list_dir" | "copy_in" | "copy_out" | "egress":
                return await getattr(sandbox, request)(**head)
            case "write_file":
                await sandbox.write_file(head["path"], body, head["user"])
            case "set_policy":
                await sandbox.set_policy(transfer.from_data(head["policy"]), head["phase"])
                self._remember()
            case "about":
                return self._about(head["touch"])
            case "stop":
                self._stop()
            case _:
                raise KeylessError(
                    "this sandbox was started by an older keyless: stop it, and start it again"
                )
        return None

    def _about(self, touch: bool) -> Head:
        sandbox = self._sandbox
        if touch:
            sandbox.touch()
        return {
            "run": sandbox.run_id,
            "owner": os.getpid(),
            "started": self._started,
            "policy": transfer.to_data(sandbox.asked_policy),
            "settings": sandbox.plan.settings.model_dump(mode="json", by_alias=True),
        }

    async def _exec(self, line: Line, command: Command, has_stdin: bool) -> object:
        """Input comes one piece at a time, on request, so that a signal or a hang-up is always heard."""
        process = self._sandbox.process(command)
        pieces, stdin = trio.open_memory_channel[bytes](1)

        class Input:
            def __aiter__(self) -> "Input":
                return self

            async def __anext__(self) -> bytes:
                await line.send({"wants": "stdin"})
                if data := await stdin.receive():
                    return data
                raise StopAsyncIteration

        async def listen() -> None:
            while True:
                head, body = await line.receive()
                if "signal" in head:
                    nursery.start_soon(process.signal, head["signal"])
                elif "resize" in head:
                    nursery.start_soon(process.resize, *head["resize"])
                else:
                    pieces.send_nowait(body)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            outputs = (partial(line.send, {"stream": name}) for name in ("stdout", "stderr"))
            ending = await process.run(Input() if has_stdin else None, *outputs)
            nursery.cancel_scope.cancel()
        return asdict(ending)
