"""Keeps something open on the background loop between a caller's calls."""

import atexit
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, cast

import trio

from keyless.library import portal

_running: set["Hosted[Any]"] = set()
os.register_at_fork(after_in_child=_running.clear)


class Hosted[T]:
    """Runs `serve(ready)` as a task of its own. It calls `ready` with its value, and goes on until closed."""

    def __init__(self, serve: Callable[[Callable[[T], None]], Awaitable[None]]) -> None:
        self._serve = serve
        self._scope = trio.CancelScope()
        self._ready, self._done = trio.Event(), trio.Event()
        self._value: T | None = None
        self._error: Exception | None = None

    async def start(self) -> T:
        trio.lowlevel.spawn_system_task(self._run)
        try:
            await self._ready.wait()
        except BaseException:
            await self.close()
            raise
        if self._value is None:
            await self.close()
        return cast(T, self._value)

    async def close(self) -> None:
        """Raises, once, whatever went wrong in it."""
        self._scope.cancel()
        with trio.CancelScope(shield=True):
            await self._done.wait()
        error, self._error = self._error, None
        if error:
            raise error

    async def _run(self) -> None:
        def ready(value: T) -> None:
            self._value = value
            self._ready.set()

        _running.add(self)
        try:
            with self._scope:
                await self._serve(ready)
        except Exception as error:
            self._error = error
        finally:
            _running.discard(self)
            self._ready.set()
            self._done.set()


@atexit.register
def _close_what_is_left() -> None:
    """That seals their logs. If Python starts no more threads by now, the watchdog removes the containers."""

    async def close(hosted: Hosted[Any]) -> None:
        with suppress(Exception):
            await hosted.close()

    async def close_all() -> None:
        async with trio.open_nursery() as nursery:
            for hosted in list(_running):
                nursery.start_soon(close, hosted)

    if _running:
        portal.call(close_all)
