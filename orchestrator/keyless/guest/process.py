"""One command in a container. Its time-out is kept here, whatever its guest does."""

import math
from collections.abc import AsyncIterable
from contextlib import suppress

import trio

from keyless.guest import client
from keyless.guest.client import Guest, Note
from keyless.guest.container import Container
from keyless.guest.multiplexer import ChannelProcess, send_input
from keyless.guest.program.framing import BYTES_AFTER_EXIT, ERRORS, WINDOW
from keyless.spec.command import KILLED_CODE, TIMEOUT_CODE, Command, Exit, Sink
from keyless.spec.errors import ExecError
from keyless_gateway import Broken, ungrouped

_LOOK_SECONDS = 0.25


class GuestProcess(ChannelProcess):
    """Its command's `user` is None for the sandbox's own, and its variables are all that it gets."""

    _guest: Guest

    def __init__(self, container: Container, command: Command) -> None:
        super().__init__()
        self._container = container
        self._command = command
        self._pid: int | None = None
        self._result: Note | None = None
        self._timed_out = self._is_passing_on = self._is_settled = False

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        command, container = self._command, self._container
        guest = self._guest = await container.guest_of(command.user)
        cwd = guest.locate(command.cwd or "/")
        channel = guest.open(
            "run",
            argv=command.argv,
            cwd=cwd,
            env=dict(command.env),
            terminal=command.terminal,
            is_witnessed=command.is_witnessed,
        )
        self._attach(channel)
        try:
            with suppress(Broken), ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(send_input, channel, stdin) if stdin else await channel.send_eof()
                    nursery.start_soon(self._supervise)
                    await self._pass_on(stdout, stderr)
                    nursery.cancel_scope.cancel()
        finally:
            await self._settle()
            channel.close()
        if guest.gone.is_set() or not self._result:
            await container.check_not_lost()
        if self._timed_out:
            return Exit(TIMEOUT_CODE, "timeout")
        if not (result := self._result):
            return Exit(KILLED_CODE, "exited")  # along with its user's guest
        if result.code is None:
            place = f"{command.cwd}: " * (result.path == cwd)
            raise ExecError(f"the command could not be started: {place}{result.cause}")
        kills = max(result.oom_kills, 0)
        return Exit(result.code, "oom" if result.code == KILLED_CODE and kills else "exited", kills)

    async def _supervise(self) -> None:
        timeout = self._command.timeout or math.inf
        with trio.move_on_after(timeout) as patience:
            await self._hear()
        if patience.cancelled_caught:
            await self._settle()
            self._timed_out = not self._result or self._result.ended is not None
        # The rest of the output is due. Only a reader's own slowness may hold it up.
        seconds_left = client.CONFIRM_SECONDS if timeout < math.inf else math.inf
        while seconds_left > 0:
            await trio.sleep(_LOOK_SECONDS)
            seconds_left -= _LOOK_SECONDS * (not self._is_passing_on)
        self._guest.give_up(client.SILENCE)

    async def _hear(self) -> None:
        with suppress(Broken, ExecError):
            while not self._result:
                note = await self._guest.next_note(self._channel)
                self._pid = self._pid or note.pid
                self._result = note if note.code is not None or note.error else None
                await trio.lowlevel.checkpoint_if_cancelled()

    async def _settle(self) -> None:
        """After this, the command is not running."""
        if self._is_settled:
            return
        self._is_settled = True
        with trio.CancelScope(shield=True):
            if not self._result:
                self._channel.note(end=True)
                with trio.move_on_after(client.CONFIRM_SECONDS):
                    await self._hear()
            was_killed = self._channel.is_reset
            if not self._result:
                self._guest.give_up(self._guest.why_gone if was_killed else client.SILENCE)
            if self._result.ended is False if self._result else self._pid or not was_killed:
                await self._container.end_command(self._pid, self._command.user)

    async def _pass_on(self, stdout: Sink, stderr: Sink) -> None:
        bytes_left = 2 * (BYTES_AFTER_EXIT + WINDOW)
        while piece := await self._channel.next_piece():
            bytes_left -= len(piece[1]) * bool(self._result and self._command.timeout)
            if bytes_left < 0:
                self._guest.fail(client.NONSENSE)
            self._is_passing_on = True
            await (stderr if piece[0] == ERRORS else stdout)(piece[1])
            self._is_passing_on = False
