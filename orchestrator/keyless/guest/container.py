"""A sandbox's container, as its guests: the first process, and one more for each other user."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from keyless.guest.client import Guest, GuestStream
from keyless.host.background import Background
from keyless.spec.errors import EngineError, ExecError, SandboxLost
from keyless_gateway import Socket

_GONE = "the sandbox's container is gone: it was stopped or removed, or its engine was"
_UNENDED = "the sandbox was stopped, because a command in it could not be ended"


class Container:
    """If its first guest goes, for whatever reason, so does it."""

    def __init__(
        self,
        stream: GuestStream,
        background: Background,
        *,
        remove: Callable[[], Awaitable[None]],
        enter_as: Callable[[str], Awaitable[GuestStream]] | None = None,
        disk_budget: int = 0,
        locate: Callable[[str], str] = str,
    ) -> None:
        """`locate` gives the path that a guest knows one of the sandbox's by."""
        self.guest = Guest(stream, SandboxLost, _GONE, locate)
        self.gone = trio.Event()
        self.disk_budget = disk_budget
        self.env: dict[str, str] = {}  # what its commands need to reach the gateway
        self.services: dict[str, Container] = {}
        self.is_reader = False  # of what a sandbox has left: its guest is root, whoever owns that
        self._background = background
        self._remove = remove
        self._enter_as = enter_as
        self._others: dict[str, Guest] = {}
        self._entering = trio.Lock()
        background.start(self._run)

    async def guest_of(self, user: str | None) -> Guest:
        """With no user, the sandbox's own."""
        self.guest.check_alive()
        if user is None or not self._enter_as:
            return self.guest
        async with self._entering:
            if (guest := self._others.get(user)) and not guest.gone.is_set():
                return guest
            try:
                stream = await self._enter_as(user)
                guest = Guest(stream, ExecError, f"the processes of {user} were killed", self.guest.locate)
                self._background.start(guest.run)
                problem = await guest.why_not_ready()
            except EngineError as error:
                problem = str(error)
            if problem or not guest:
                await self.check_not_lost()
                raise ExecError(f"nothing could be started as the user {user}: {problem}")
            self._others[user] = guest
            return guest

    async def owner_of(self, socket: Socket) -> str:
        """Each guest sees only its own user's programs. A service's come after its name."""
        for guest in (self.guest, *self._others.values()):
            if program := await guest.owner_of(socket):
                return program
        for name, service in list(self.services.items()):
            if program := await service.owner_of(socket):
                return f"{name}/{program}"
        return ""

    async def check_not_lost(self) -> None:
        """For when something has failed that the container's end would explain."""
        with trio.move_on_after(0.5):
            await self.guest.gone.wait()
        self.guest.check_alive()

    async def end_command(self, leader: int | None, user: str | None) -> None:
        """For when its own guest has not confirmed that. If no other does, the whole sandbox goes."""
        for each in (None, user) if leader and user else ():
            with suppress(ExecError, SandboxLost):
                if await (await self.guest_of(each)).end(leader):
                    return
        await self.stop(_UNENDED)

    async def end_processes(self) -> None:
        """All that commands have left running."""
        while self._others:
            await self._others.popitem()[1].leave()
        if not await self.guest.end(None):
            await self.stop(_UNENDED)
        self.guest.check_alive()

    async def stop(self, why: str) -> None:
        self.guest.give_up(why)
        await self.gone.wait()

    async def _run(self) -> None:
        try:
            await self.guest.run()
            await self._remove()
        finally:
            self.gone.set()
