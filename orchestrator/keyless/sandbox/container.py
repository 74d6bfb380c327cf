"""A sandbox's running container."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import trio

from keyless.engines import archives
from keyless.engines.engine import Engine
from keyless.errors import EngineError, SandboxLost
from keyless.sandbox import signal_program
from keyless.sandbox.command import Command, Process
from keyless.sandbox.helper import Helper
from keyless.sandbox.keeper import Keeper
from keyless.sandbox.process import ContainerProcess

# Linux's numbers, whatever the host is.
_SIGNALS = {
    "SIGHUP": 1,
    "SIGINT": 2,
    "SIGQUIT": 3,
    "SIGUSR1": 10,
    "SIGUSR2": 12,
    "SIGPIPE": 13,
    "SIGTERM": 15,
}
_SIGNAL_SECONDS = 20


@dataclass
class Container:
    engine: Engine
    id: str
    keeper: Keeper
    helper: Helper
    disk_budget: int
    why_gone: str = "the sandbox's container is gone: it was stopped or removed, or its engine was"

    @property
    def gone(self) -> trio.Event:
        return self.keeper.gone

    def process(self, command: Command) -> Process:
        return ContainerProcess(self, command)

    async def end_processes(self) -> None:
        await self.end(signal_program.EVERYONE)

    def check_alive(self) -> None:
        if self.keeper.gone.is_set():
            raise SandboxLost(self.why_gone)

    async def stop(self, why: str) -> None:
        self.why_gone = why
        await self.engine.remove(self.id)

    async def put_archive(self, folder: str, chunks: Iterable[bytes]) -> None:
        await self.engine.call(self.engine.api.put_archive, self.id, folder, iter(chunks))

    async def get_archive(self, path: str, consume: Callable[[Iterator[bytes]], None]) -> None:
        await archives.read(self.engine, self.id, path, consume)

    async def signal(self, leader: int, name: str) -> None:
        await self._send(leader, str(_SIGNALS[name]))

    async def end(self, leader: int) -> None:
        """End a command and all that it started. If that cannot be done, the whole sandbox goes."""
        if not self.keeper.gone.is_set() and not await self._send(leader, "end"):
            await self.stop("the sandbox was stopped, because a command in it could not be ended")

    async def _send(self, leader: int, action: str) -> bool:
        argv = [
            "python3",
            "-I",
            "-S",
            "-c",
            inspect.getsource(signal_program),
            str(leader),
            action,
            str(self.keeper.pid),
        ]
        with suppress(EngineError), trio.move_on_after(_SIGNAL_SECONDS):
            return (await self.helper.run(argv, ["KILL"], beside=self.id))[0] == 0
        return False
