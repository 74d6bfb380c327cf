"""One command in a container."""

import math
import re
from collections import deque
from collections.abc import AsyncIterable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import trio

from keyless.engines.attach import STDERR, STDOUT, Attachment
from keyless.errors import EngineError, ExecError
from keyless.sandbox import podman_exec
from keyless.sandbox.command import KILLED_CODE, TIMEOUT_CODE, Command, Exit, Sink
from keyless_gateway import Broken, ungrouped

if TYPE_CHECKING:
    from keyless.sandbox.container import Container

_BUFFER_BYTES = 256 * 1024
_BUFFER_BYTES_AFTER_EXIT = 16 * 1024**2
_EXIT_POLL_SECONDS = 0.25
_START_SECONDS = 60
_PID = re.compile(rb"^([1-9][0-9]{0,9})\r?\n", re.MULTILINE)


class ContainerProcess:
    def __init__(self, container: "Container", command: Command) -> None:
        self._container = container
        self._command = command
        self._started = trio.Event()
        self._exec_id = ""
        self._pid = 0
        self._wrapper: podman_exec.Wrapper | None = None
        self._feeding = trio.CancelScope()
        self._exited = self._timed_out = self._drained = False
        self._frames: deque[tuple[int, bytes]] = deque()
        self._buffered = 0
        self._moved = trio.lowlevel.ParkingLot()

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        container, engine = self._container, self._container.engine
        container.check_alive()
        try:
            kills_before = await container.keeper.oom_kills()
            with trio.CancelScope(shield=True):  # until its pid is known, a command cannot be ended
                attachment = await self._start(has_stdin=stdin is not None)
            with closing(attachment), ungrouped():
                async with trio.open_nursery() as delivery:
                    delivery.start_soon(self._deliver, stdout, stderr)
                    async with trio.open_nursery() as running:
                        running.start_soon(self._feed, attachment, stdin)
                        running.start_soon(self._end_at_timeout)
                        await self._collect(attachment)
                        code = await engine.exit_code(self._exec_id)
                        self._exited = True
                        running.cancel_scope.cancel()
        except (EngineError, ExecError):
            await self._check_not_lost()
            raise
        finally:
            if self._pid and not self._exited:
                with trio.CancelScope(shield=True):
                    await container.end(self._pid)
        if self._timed_out:
            container.check_alive()
            return Exit(TIMEOUT_CODE, "timeout")
        kills_after = await container.keeper.oom_kills() if code else kills_before
        if kills_after is None and code:
            await self._check_not_lost()
        kills = (kills_after or 0) - (kills_before or 0) if kills_before is not None else 0
        return Exit(code, "oom" if code == KILLED_CODE and kills > 0 else "exited", max(kills, 0))

    async def signal(self, name: str) -> None:
        await self._started.wait()
        if not self._exited:
            await self._container.signal(self._pid, name)

    async def resize(self, rows: int, columns: int) -> None:
        await self._started.wait()
        engine = self._container.engine
        with suppress(EngineError):  # it may just have ended
            await engine.call(engine.api.exec_resize, self._exec_id, height=rows, width=columns)

    async def _check_not_lost(self) -> None:
        with trio.move_on_after(1):
            await self._container.keeper.gone.wait()
        self._container.check_alive()

    async def _start(self, *, has_stdin: bool) -> Attachment:
        engine, command = self._container.engine, self._command
        # The engine does not tell a command's pid inside the container, so a shell says it first.
        script = 'cd -- "$1" || exit; unset OLDPWD; shift; echo $$ >&2; '
        if engine.is_podman and engine.is_rootless:
            script = podman_exec.limits(self._container.disk_budget) + script
        if engine.is_podman and not command.terminal:
            self._wrapper = podman_exec.Wrapper(has_stdin=has_stdin)
        script += self._wrapper.script if self._wrapper else 'exec "$@"'
        if command.terminal:
            script = "command -p stty rows {} cols {} 2>/dev/null; ".format(*command.terminal) + script
        created = await engine.call(
            engine.api.exec_create,
            self._container.id,
            ["/bin/sh", "-c", script, "keyless", command.cwd, *command.argv],
            stdin=has_stdin,
            tty=bool(command.terminal),
            user=command.user,
            environment=dict(command.env),
        )
        self._exec_id = created["Id"]
        try:
            attachment = await engine.start_exec(self._exec_id, tty=bool(command.terminal))
        except EngineError as error:
            raise ExecError(f"the command could not be started: {error}") from None
        try:
            await self._read_pid(attachment, STDOUT if command.terminal else STDERR)
        except BaseException:
            attachment.close()
            raise
        self._started.set()
        return attachment

    async def _read_pid(self, attachment: Attachment, announcing: int) -> None:
        said = b""
        with trio.move_on_after(_START_SECONDS):
            while self._buffered < _BUFFER_BYTES_AFTER_EXIT and (frame := await attachment.receive()):
                if frame[0] != announcing:
                    self._keep(*frame)
                    continue
                said += frame[1]
                # A loader or a shell may warn about something before the pid is out.
                if match := _PID.search(said):
                    self._pid = int(match[1])
                    self._keep(announcing, said[: match.start()] + said[match.end() :])
                    return
                if len(said) > _BUFFER_BYTES:
                    break
        words = (said + b"".join(data for _, data in self._frames)).decode(errors="replace").strip()
        raise ExecError(f"the command could not be started: {words[-500:] or 'the engine gave no reason'}")

    async def _feed(self, attachment: Attachment, stdin: AsyncIterable[bytes] | None) -> None:
        if stdin is not None:
            with self._feeding, suppress(Broken):
                async for data in stdin:
                    await attachment.send(data)
            if not self._command.terminal:
                await attachment.send_eof()

    async def _end_at_timeout(self) -> None:
        await trio.sleep(self._command.timeout or math.inf)
        if not await self._container.keeper.has_exited(self._pid):
            self._timed_out = True
            with trio.CancelScope(shield=True):
                await self._container.end(self._pid)

    async def _collect(self, attachment: Attachment) -> None:
        """Docker drops what is unread two seconds after an exit, so from then on we stop holding back."""
        limit, next_poll = _BUFFER_BYTES, trio.current_time() + _EXIT_POLL_SECONDS
        while frame := await attachment.receive():
            self._keep(*frame)
            while self._buffered > limit:
                with trio.move_on_at(next_poll):
                    await self._moved.park()
                if trio.current_time() >= next_poll:
                    if await self._container.keeper.has_exited(self._pid):
                        limit = _BUFFER_BYTES_AFTER_EXIT
                    next_poll = trio.current_time() + _EXIT_POLL_SECONDS
        self._keep(STDERR, b"")
        self._drained = True
        self._moved.unpark_all()

    def _keep(self, source: int, data: bytes) -> None:
        if self._wrapper and source == STDERR:
            data = self._wrapper.without_mark(data)
            if self._wrapper.has_ended:
                self._feeding.cancel()
        if data:
            self._frames.append((source, data))
            self._buffered += len(data)
            self._moved.unpark_all()

    async def _deliver(self, stdout: Sink, stderr: Sink) -> None:
        while self._frames or not self._drained:
            if not self._frames:
                await self._moved.park()
                continue
            source, data = self._frames.popleft()
            await (stderr if source == STDERR else stdout)(data)
            self._buffered -= len(data)
            self._moved.unpark_all()
