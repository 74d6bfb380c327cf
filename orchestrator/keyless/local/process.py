"""One command on the host."""

import math
import os
import pty
import signal
import termios
from collections.abc import AsyncIterable, Callable
from contextlib import ExitStack, suppress

import trio

from keyless.errors import ExecError
from keyless.sandbox.command import TIMEOUT_CODE, Command, Exit, Sink
from keyless_gateway import ungrouped

_AFTER_EXIT_SECONDS = 0.2


def signal_group(group: int, number: int) -> bool:
    """Whether it is still there."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
        return True
    return False


class LocalProcess:
    def __init__(
        self,
        command: Command,
        launcher: Callable[[list[str]], list[str]],
        started: Callable[[int], None],
        check_alive: Callable[[], None],
    ) -> None:
        self._command = command
        self._launcher = launcher
        self._on_start = started
        self._check_alive = check_alive
        self._started = trio.Event()
        self._pid = self._terminal = 0
        self._waits: set[trio.CancelScope] = set()
        self._exited = False

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        with ExitStack() as ours, ungrouped():
            process, (feed, *outputs) = await self._start(ours)
            try:
                async with trio.open_nursery() as reading:
                    for stream, sink in zip(outputs, (stdout, stderr), strict=False):
                        reading.start_soon(self._read, stream, sink)
                    async with trio.open_nursery() as feeding:
                        feeding.start_soon(self._feed, feed, stdin)
                        with trio.move_on_after(self._command.timeout or math.inf) as patience:
                            await process.wait()
                        feeding.cancel_scope.cancel()
                    if patience.cancelled_caught:
                        signal_group(self._pid, signal.SIGKILL)
                    self._exited = True
                    for waiting in self._waits:  # a background child may hold the output open
                        waiting.relative_deadline = _AFTER_EXIT_SECONDS
            finally:
                if process.poll() is None:
                    signal_group(self._pid, signal.SIGKILL)
                with trio.CancelScope(shield=True):
                    code = await process.wait()
        self._check_alive()
        return (
            Exit(TIMEOUT_CODE, "timeout")
            if patience.cancelled_caught
            else Exit(128 - code if code < 0 else code, "exited")
        )

    async def signal(self, name: str) -> None:
        await self._started.wait()
        if not self._exited:
            signal_group(self._pid, signal.Signals[name])

    async def resize(self, rows: int, columns: int) -> None:
        await self._started.wait()
        if self._terminal and not self._exited:
            termios.tcsetwinsize(self._terminal, (rows, columns))

    async def _start(self, ours: ExitStack) -> tuple[trio.Process, list[trio.lowlevel.FdStream]]:
        command, script = self._command, 'cd -- "$1" || exit 126; unset OLDPWD; shift; exec "$@"'
        if command.terminal:
            self._terminal, far = pty.openpty()
            termios.tcsetwinsize(self._terminal, command.terminal)
            near, theirs = [self._terminal, os.dup(self._terminal)], [far, os.dup(far), os.dup(far)]
            script = f"exec 0<>{os.ttyname(far)}; {script}"  # opening it makes it the new session's terminal
        else:
            pipes = [os.pipe()[::-1], os.pipe(), os.pipe()]
            near, theirs = [pipe[0] for pipe in pipes], [pipe[1] for pipe in pipes]
        streams = [trio.lowlevel.FdStream(descriptor) for descriptor in near]
        for stream in streams:
            ours.callback(stream.close)
        argv = self._launcher(["/bin/sh", "-c", script, "keyless", command.cwd or "/", *command.argv])
        try:
            with trio.CancelScope(shield=True):
                process = await trio.lowlevel.open_process(
                    argv,
                    stdin=theirs[0],
                    stdout=theirs[1],
                    stderr=theirs[2],
                    env=command.env,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise ExecError(f"the command could not be started: {error}") from None
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        self._pid = process.pid
        self._on_start(process.pid)
        self._started.set()
        return process, streams

    async def _feed(self, stream: trio.lowlevel.FdStream, stdin: AsyncIterable[bytes] | None) -> None:
        with suppress(trio.BrokenResourceError):
            if stdin is not None:
                async for data in stdin:
                    await stream.send_all(data)
        if not self._command.terminal:
            stream.close()

    async def _read(self, stream: trio.lowlevel.FdStream, sink: Sink) -> None:
        reads_after_exit = 0
        with suppress(trio.BrokenResourceError):  # how a terminal ends
            while reads_after_exit < 32:  # more than a pipe holds, and an end to a child that never stops
                reads_after_exit, data = reads_after_exit + self._exited, b""
                with trio.move_on_after(_AFTER_EXIT_SECONDS if self._exited else math.inf) as waiting:
                    self._waits.add(waiting)
                    data = await stream.receive_some()
                self._waits.discard(waiting)
                if waiting.cancelled_caught and not data:
                    break
                if not data:
                    return
                await sink(data)
            # A background child still holds it, and would die of its next write if no one read.
            os.set_blocking(stream.fileno(), True)
            await trio.run_process(
                ["/bin/sh", "-c", "exec 3<&0; cat <&3 >/dev/null 2>&1 &"],
                stdin=stream.fileno(),
                env={"PATH": os.defpath},
            )
