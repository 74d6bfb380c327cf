"""The background thread whose trio loop runs every sandbox of this process, and their gateway."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import cast

import trio

from keyless.host.files import allow_many_descriptors

_starting = threading.Lock()


@cache
def _loop(pid: int) -> trio.lowlevel.TrioToken:
    """One for each process, as a forked child has none of its parent's threads."""
    allow_many_descriptors()
    ready: Future[trio.lowlevel.TrioToken] = Future()

    async def main() -> None:
        ready.set_result(trio.lowlevel.current_trio_token())
        await trio.sleep_forever()

    threading.Thread(target=trio.run, args=(main,), name="keyless", daemon=True).start()
    return ready.result()


class _Job[T]:
    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._scope = trio.CancelScope()
        with _starting:
            self._token = _loop(os.getpid())
        self._token.run_sync_soon(trio.lowlevel.spawn_system_task, self._run, work)

    def cancel(self) -> None:
        self._token.run_sync_soon(self._scope.cancel)

    async def _run(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            with self._scope:
                return self.future.set_result(await work())
            raise RuntimeError("the call was cancelled")
        except Exception as error:
            self.future.set_exception(error)


def call[T](work: Callable[[], Awaitable[T]]) -> T:
    """Block until it is done. An interrupt cancels it, and waits for its clean-up."""
    job = _Job(work)
    try:
        job.future.exception()
    except BaseException:
        job.cancel()
        job.future.exception()
        raise
    return job.future.result()


async def call_async[T](work: Callable[[], Awaitable[T]]) -> T:
    """The same, from trio or asyncio."""
    in_trio = trio.lowlevel.in_trio_task()
    done = trio.Event() if in_trio else asyncio.Event()
    soon = (
        trio.lowlevel.current_trio_token().run_sync_soon
        if in_trio
        else asyncio.get_running_loop().call_soon_threadsafe
    )

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the caller's loop has ended
            soon(done.set)

    job = _Job(work)
    job.future.add_done_callback(wake)
    try:
        await done.wait()
    except BaseException:
        job.cancel()
        if in_trio:
            with trio.CancelScope(shield=True):
                await done.wait()
        else:
            await done.wait()
        raise
    return job.future.result()


def calling_back[A, T](callback: Callable[[A], T | Awaitable[T]]) -> Callable[[A], Awaitable[T]]:
    """A plain function runs in a thread, and an async one on the loop from which this is called."""
    token = trio.lowlevel.current_trio_token() if trio.lowlevel.in_trio_task() else None
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = None

    def call(argument: A) -> T:
        async def finish() -> T:
            return await cast(Awaitable[T], result)

        if not inspect.isawaitable(result := callback(argument)):
            return result
        if token:
            return trio.from_thread.run(finish, trio_token=token)
        return asyncio.run_coroutine_threadsafe(finish(), loop).result() if loop else asyncio.run(finish())

    async def in_a_thread(argument: A) -> T:
        return await trio.to_thread.run_sync(call, argument, abandon_on_cancel=True)

    return in_a_thread
