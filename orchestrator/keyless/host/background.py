"""Tasks that last exactly as long as a block, so that its clean-up can use them even once it is cancelled."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio


class Background:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.scopes: list[trio.CancelScope] = []
        self._nursery = nursery

    def start[*Arguments](
        self, task: Callable[[*Arguments], Awaitable[None]], *arguments: *Arguments
    ) -> None:
        async def run() -> None:
            with scope:
                await task(*arguments)

        self.scopes.append(scope := trio.CancelScope(shield=True))
        self._nursery.start_soon(run)


@asynccontextmanager
async def open_background() -> AsyncIterator[Background]:
    async with trio.open_nursery() as nursery:
        background = Background(nursery)
        try:
            yield background
        finally:
            for scope in background.scopes:
                scope.cancel()
