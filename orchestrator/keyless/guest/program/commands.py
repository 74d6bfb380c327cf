"""Runs commands, with pipes or a terminal. What they leave behind keeps running, and may keep printing."""

import asyncio
import errno
import fcntl
import math
import os
import signal
import subprocess
import termios
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

from . import families, witness
from .framing import BYTES_AFTER_EXIT, CHUNK_BYTES, DATA, ERRORS, Channel
from .loop import Broken, Lot, cancel, readable, start, write_all

_CANNOT_EXECUTE, _NOT_FOUND, _KILLED = 126, 127, 137
_END_SECONDS, _QUIET_SECONDS, _FILTER_SECONDS = 0.02, 0.3, 2.0
_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class Commands:
    def __init__(self, expendable: Callable[[], AbstractContextManager[None]], *, is_contained: bool) -> None:
        self._expendable = expendable
        self._counters = [path for path in _OOM_COUNTERS if is_contained and os.path.exists(path)]
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._left_behind: list[int] = []  # the groups that have outlived their commands
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    async def run(
        self,
        channel: Channel,
        argv: list[str],
        cwd: str,
        env: dict[str, str],
        terminal: list[int] | None,
        is_witnessed: bool,
    ) -> dict[str, Any]:
        kills, env = self._oom_kills(), {**env, "PWD": cwd, "HOME": env.get("HOME") or os.getenv("HOME", "/")}
        with ExitStack() as ours, ExitStack() as theirs:
            near, far = _streams(terminal, ours, theirs)
            try:
                pid = await self._spawn(channel, argv, cwd, env, far, is_witnessed)
            except OSError as error:
                if not (error.filename and os.access(f"{cwd}/.", os.X_OK)) or error.errno == errno.E2BIG:
                    raise
                is_missing = error.errno == errno.ENOENT
                words = f"keyless: {argv[0]}: {'not found' if is_missing else error.strerror}"
                await channel.send(os.fsencode(words + ("\r\n" if terminal else "\n")), ERRORS)
                return {"code": _NOT_FOUND if is_missing else _CANNOT_EXECUTE}
            own_input = os.fstat(near[0]).st_ino
            ours.pop_all()
        exited = self._exits[pid] = asyncio.get_running_loop().create_future()
        channel.note(pid=pid)
        outputs = [_Output(each, channel, kind) for each, kind in zip(near[1:], (DATA, ERRORS), strict=False)]
        feeding = start(_feed(channel, near[0], is_terminal=bool(terminal)))
        listening = start(_listen(channel, pid, near[0] if terminal else None))
        await asyncio.wait([exited, listening], return_when=asyncio.FIRST_COMPLETED)
        await cancel(listening)
        ended = None if exited.done() else await families.end(pid)
        self._left_behind = list(filter(lambda group: families.is_there(-group), [*self._left_behind, pid]))
        code = exited.result() if exited.done() else _KILLED
        channel.note(code=code, ended=ended, oom_kills=self._oom_kills() - kills)
        for output in outputs:
            output.bytes_left = BYTES_AFTER_EXIT
        await cancel(feeding)
        if terminal:
            os.close(near[0])
        _, unended = await asyncio.wait([output.forwarding for output in outputs], timeout=_END_SECONDS)
        patience = _FILTER_SECONDS if unended and families.has_a_filter(pid, own_input) else 0
        await asyncio.gather(*(output.finish(patience) for output in outputs))
        return {}

    async def end(self, channel: Channel | None = None, leader: int | None = None) -> dict[str, Any]:
        ended = await families.end(leader)
        if not leader:  # where there is no /proc, only these are known
            families.send([-group for group in (*self._left_behind, *self._exits)], signal.SIGKILL)
        return {"ended": ended}

    async def _spawn(
        self,
        channel: Channel,
        argv: list[str],
        cwd: str,
        env: dict[str, str],
        far: list[int],
        is_witnessed: bool,
    ) -> int:
        take_terminal = partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0) if far[0] == far[1] else None
        while True:
            try:
                with (
                    self._expendable(),
                    witness.current.starting()
                    if is_witnessed and witness.current
                    else nullcontext() as submit,
                ):
                    process = subprocess.Popen(
                        argv,
                        stdin=far[0],
                        stdout=far[1],
                        stderr=far[2],
                        cwd=cwd,
                        env=env,
                        start_new_session=True,
                        preexec_fn=submit or take_terminal,
                    )
            except BlockingIOError:
                if not await families.make_room(self._exits):
                    raise OSError(errno.EAGAIN, "the sandbox is at its process limit: raise --pids") from None
                self._reap()
                await channel.send(b"keyless: at the process limit, so a background job was ended\n", ERRORS)
            except OSError as error:
                if error.errno != errno.ENOEXEC or argv[0] == "/bin/sh":
                    raise
                argv = ["/bin/sh", "-c", 'exec "$@"', "keyless", *argv]  # a script with no #! line
            else:
                process.returncode = 0  # so that it leaves the reaping to us
                return process.pid

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if exited := self._exits.pop(child[0], None):
                    code = os.waitstatus_to_exitcode(child[1])
                    exited.set_result(128 - code if code < 0 else code)

    def _oom_kills(self) -> int:
        """An engine's own OOMKilled stays false when the victim is not the container's first process."""
        for path in self._counters:
            with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
                words = file.read(4096).split()
                return int(words[words.index(b"oom_kill") + 1])
        return 0


class _Output:
    def __init__(self, descriptor: int, channel: Channel, kind: int) -> None:
        self._descriptor = descriptor
        self._lot = Lot()
        self._patience = math.inf  # for all the waits for more, but not those for the reader
        self._has_ended = False
        self.bytes_left = math.inf
        self.forwarding = start(self._forward(channel, kind))

    async def finish(self, patience: float) -> None:
        """The command has exited, so the rest of what it wrote is in the pipe, or in a filter."""
        self._patience = patience
        self._lot.unpark_all()
        await self.forwarding
        os.close(self._descriptor) if self._has_ended else start(self._discard())

    async def _forward(self, channel: Channel, kind: int) -> None:
        with suppress(Broken, TimeoutError):
            while self.bytes_left > 0:
                if data := self._read():
                    self.bytes_left -= len(data)
                    await channel.send(data, kind)
                elif self._has_ended or self._patience <= 0:
                    return
                elif self._patience == math.inf:
                    await readable(self._descriptor, self._lot)
                else:
                    since = time.monotonic()
                    await asyncio.wait_for(readable(self._descriptor, self._lot), _QUIET_SECONDS)
                    self._patience -= time.monotonic() - since

    async def _discard(self) -> None:
        while not self._has_ended:
            await readable(self._descriptor, self._lot)
            self._read()
        os.close(self._descriptor)

    def _read(self) -> bytes:
        try:
            data = os.read(self._descriptor, CHUNK_BYTES)
        except BlockingIOError:
            return b""
        except OSError:  # how a terminal ends
            data = b""
        self._has_ended = not data
        return data


def _streams(terminal: list[int] | None, ours: ExitStack, theirs: ExitStack) -> tuple[list[int], list[int]]:
    """Our ends, with the input first, and the command's three."""

    def keep(pair: tuple[int, ...]) -> None:
        near.append(pair[0])
        far.append(pair[1])
        ours.callback(os.close, pair[0])
        theirs.callback(os.close, pair[1])
        os.set_blocking(pair[0], False)

    near, far = list[int](), list[int]()
    if terminal:
        keep(os.openpty())
        keep((os.dup(near[0]), os.dup(far[0])))
        termios.tcsetwinsize(near[0], (terminal[0], terminal[1]))
        return near, far[:1] * 3
    for order in (-1, 1, 1):
        keep(os.pipe()[::order])
    return near, far


async def _feed(channel: Channel, descriptor: int, *, is_terminal: bool) -> None:
    try:
        with suppress(OSError, Broken):
            while data := await channel.receive():
                await write_all(descriptor, data)
    finally:
        if not is_terminal:
            os.close(descriptor)


async def _listen(channel: Channel, pid: int, terminal: int | None) -> None:
    """Returns when the command is to be ended."""
    with suppress(Broken):
        while "end" not in (note := await channel.next_note()):
            if "signal" in note:
                families.send([-pid], signal.Signals[note["signal"]])
            elif terminal is not None:
                termios.tcsetwinsize(terminal, tuple(note["resize"]))
