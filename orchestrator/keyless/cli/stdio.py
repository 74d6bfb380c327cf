"""This process's standard streams, lent to a command in a sandbox."""

import errno
import os
import select
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress

import trio

from keyless.cli import terminal
from keyless.spec.command import Exit, Process
from keyless.spec.errors import UsageError

_READ_BYTES = 256 * 1024


def terminal_size() -> tuple[int, int] | None:
    """A terminal merges stdout with stderr and rewrites line ends, so all three streams must be one."""
    if not all(map(os.isatty, (0, 1, 2))):
        return None
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


async def connect(process: Process, *, raw: bool) -> Exit:
    async def write(data: bytes) -> None:
        follow(data)
        await output.write(data)

    output = _Output(1, process)
    with terminal.lent() if raw else nullcontext(lambda data: None) as follow:
        return await process.run(_Input(), write, _Output(2, process).write)


class _Input:
    """Threads, because making a shared descriptor non-blocking would change it for the user's shell too."""

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if data := await trio.to_thread.run_sync(self._read, abandon_on_cancel=True):
            return data
        raise StopAsyncIteration

    def _read(self) -> bytes:
        try:
            select.select([0], [], [])
            return os.read(0, _READ_BYTES)
        except OSError:
            return b""


class _Output:
    def __init__(self, descriptor: int, process: Process) -> None:
        self._descriptor = descriptor
        self._process = process
        self._open = True

    async def write(self, data: bytes) -> None:
        try:
            if self._open:
                await trio.to_thread.run_sync(self._write, memoryview(data), abandon_on_cancel=True)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # a closed pipe, a closed terminal
                raise UsageError(f"cannot write the command's output: {error.strerror}") from None
            self._open = False
            await self._process.signal("SIGPIPE")

    def _write(self, data: memoryview) -> None:
        while data:
            select.select([], [self._descriptor], [])
            with suppress(BlockingIOError):
                data = data[os.write(self._descriptor, data) :]
