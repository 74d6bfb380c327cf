"""The framing on asyncio, over this process's stdin and stdout."""

import asyncio
import fcntl
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from .framing import WINDOW, Multiplexer

_SET_PIPE_SIZE = 1031
_tasks: set[asyncio.Task[None]] = set()


class Broken(Exception):
    """The other end has gone."""


class Lot:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    async def park(self) -> None:
        self._event.clear()
        await self._event.wait()

    def unpark_all(self) -> None:
        self._event.set()


class Stdio(Multiplexer):
    new_lot = Lot
    Broken = Broken

    async def pause(self) -> None:
        pass  # a window's worth is all that can come between two waits

    async def run(self) -> None:
        """An empty datagram says that we are ready. Returns when the owner has gone."""
        for descriptor in (0, 1):
            os.set_blocking(descriptor, False)
            with suppress(OSError):
                fcntl.fcntl(descriptor, _SET_PIPE_SIZE, WINDOW)
        self.send_datagram(b"")
        loop, gone = asyncio.get_running_loop(), asyncio.Event()

        def read() -> None:
            data = b""
            with suppress(BlockingIOError):
                with suppress(ConnectionError):
                    data = os.read(0, WINDOW)
                self.feed(data) if data else gone.set()

        async def write() -> None:
            with suppress(OSError):
                while True:
                    await write_all(1, await self.next_output())
            gone.set()

        loop.add_reader(0, read)
        start(write())
        await gone.wait()
        loop.remove_reader(0)


def start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """asyncio itself keeps no hold on a task."""
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task


async def cancel(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def readable(descriptor: int, lot: Lot) -> None:
    """It also returns when someone else wakes the lot."""
    loop = asyncio.get_running_loop()
    await _watch(descriptor, lot, loop.add_reader, loop.remove_reader)


async def write_all(descriptor: int, data: bytes | bytearray) -> None:
    rest, loop = memoryview(data), asyncio.get_running_loop()
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            await _watch(descriptor, Lot(), loop.add_writer, loop.remove_writer)


async def _watch(descriptor: int, lot: Lot, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    add(descriptor, lot.unpark_all)
    try:
        await lot.park()
    finally:
        remove(descriptor)
