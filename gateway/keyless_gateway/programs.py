"""Which program made a connection, as the sandbox itself says. It is recorded, and nothing is decided by it."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

_MOST_UNANSWERED = 64
_REFUSAL_WAITS_SECONDS = 0.05


class Socket(NamedTuple):
    """As the program that made it sees it."""

    source: str
    source_port: int
    address: str
    port: int


@dataclass
class Claim:
    program: str = ""
    heard: trio.Event = field(default_factory=trio.Event)


CLAIM = ContextVar[Claim | None]("claim", default=None)  # for all the tasks of one connection


class Programs:
    def __init__(self) -> None:
        self.identify: Callable[[Socket], Awaitable[str]] | None = None
        self._unanswered = 0

    def ask_about(self, socket: Socket, nursery: trio.Nursery) -> None:
        """From the connection's own task, which goes on at once."""

        async def ask(identify: Callable[[Socket], Awaitable[str]]) -> None:
            claim.program = (await identify(socket))[:100].encode(errors="replace").decode()
            claim.heard.set()
            self._unanswered -= 1

        if self.identify and self._unanswered < _MOST_UNANSWERED:
            self._unanswered += 1
            CLAIM.set(claim := Claim())
            nursery.start_soon(ask, self.identify)


async def give_time() -> None:
    """A refused program could exit before anyone has looked."""
    if (claim := CLAIM.get()) and not claim.heard.is_set():
        with trio.move_on_after(_REFUSAL_WAITS_SECONDS):
            await claim.heard.wait()
