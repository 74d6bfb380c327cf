"""Lets the user's other processes find and reach every sandbox that is running, named or not."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio

from keyless.host.background import open_background
from keyless.library.named.remote import RemoteSandbox
from keyless.spec.errors import UsageError
from keyless.spec.settings import Settings

if TYPE_CHECKING:
    from keyless.sandbox.live import LiveSandbox

_FOLDER = "running"
_STALE_SECONDS = 60
_SUSPENDED_AFTER_SECONDS = 5  # as by Ctrl-Z, which must not keep other runs from their answers
_SHORTEST_ID = 6  # so that a mistyped name stops no run


@asynccontextmanager
async def reachable(sandbox: "LiveSandbox") -> AsyncIterator[None]:
    """It runs all the same if the state folder is full."""
    from keyless.library.named.control import (  # `ps` and `exec` do without all that it imports
        Control,
        listening,
    )

    with ExitStack() as stack:
        async with open_background() as background:
            with suppress(OSError, UsageError):
                path = sandbox.plan.settings.state_folder(_FOLDER) / sandbox.run_id
                control = Control(
                    sandbox, partial(sandbox.stop, "the sandbox was stopped by `keyless stop`"), lambda: None
                )
                background.start(control.serve, stack.enter_context(listening(path)))
            yield


async def all_running(settings: Settings) -> list[tuple[RemoteSandbox, dict[str, Any]]]:
    """Each with what it says of itself."""
    found = []
    for path in sorted(settings.state_dir.glob(f"{_FOLDER}/*")):
        with trio.move_on_after(_SUSPENDED_AFTER_SECONDS):
            if about := await (remote := RemoteSandbox(path)).about():
                found.append((remote, about))
            else:
                _remove_if_stale(path)
    return found


async def find_run(settings: Settings, word: str) -> tuple[RemoteSandbox, dict[str, Any]] | None:
    """By its name, or the start or end of its id."""
    every = await all_running(settings)
    by_id = (each for each in every if each[1]["run"].startswith(word) or each[1]["run"].endswith(word))
    found = [each for each in every if each[1]["name"] == word] or (
        list(by_id) if len(word) >= _SHORTEST_ID else []
    )
    if len(found) > 1:
        raise UsageError(f"{word} could be any of {len(found)} runs: give more of its id")
    return found[0] if found else None


def _remove_if_stale(path: Path) -> None:
    with suppress(OSError):
        if path.lstat().st_mtime < time.time() - _STALE_SECONDS:
            path.unlink()


async def waiting_asks(settings: Settings) -> list[dict[str, Any]]:
    waiting = []
    for path in settings.state_dir.glob(f"{_FOLDER}/*"):
        with trio.move_on_after(_SUSPENDED_AFTER_SECONDS):
            waiting += await RemoteSandbox(path).asks()
    return sorted(waiting, key=lambda ask: ask["time"])


async def answer(settings: Settings, ask: str, *, allows: bool, always: bool, by: str) -> None:
    for path in settings.state_dir.glob(f"{_FOLDER}/*"):
        with trio.move_on_after(_SUSPENDED_AFTER_SECONDS):
            if await RemoteSandbox(path).answer(ask, allows=allows, always=always, by=by):
                return
    raise UsageError(
        f"no request waits as {ask}: it has been answered or has timed out. `keyless asks` lists the others"
    )
