"""What a sandbox needs from whatever runs it: containers, or for debugging the host itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from typing import Protocol

import trio

from keyless.registries import Resolved
from keyless.sandbox.command import Command, Process
from keyless.sandbox.furnishing import Furniture
from keyless_gateway import SessionHandle
from keyless_policies.model import Policy


class Machine(Protocol):
    why_gone: str
    disk_budget: int

    @property
    def gone(self) -> trio.Event: ...

    def check_alive(self) -> None:
        """Raises SandboxLost."""

    def process(self, command: Command) -> Process: ...

    async def put_archive(self, folder: str, chunks: Iterable[bytes]) -> None:
        """The chunks are made in a thread."""

    async def get_archive(self, path: str, consume: Callable[[Iterator[bytes]], None]) -> None:
        """`consume` runs in a thread."""

    async def end_processes(self) -> None:
        """All that commands have left running."""


class Backend(Protocol):
    @property
    def image(self) -> str | None: ...

    @property
    def config(self) -> Mapping[str, str]:
        """The image's `User` and `WorkingDir`."""

    @property
    def env(self) -> Mapping[str, str]:
        """The image's own variables."""

    async def resolve(self, policy: Policy) -> Resolved: ...

    async def start(
        self, stack: AsyncExitStack, run_id: str, session: SessionHandle, furniture: Furniture
    ) -> Machine:
        """All of it ends when the stack does."""
