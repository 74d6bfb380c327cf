"""Starts, stops and removes named sandboxes. Whoever holds a name's lock owns it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio

from keyless.host.files import try_lock
from keyless.host.progress import Progress
from keyless.library.named import settling, volumes
from keyless.library.named.control import Control, listening
from keyless.library.named.lasting import open_at
from keyless.library.named.records import Place
from keyless.library.named.remote import RemoteSandbox
from keyless.spec.errors import SandboxConflict
from keyless.spec.plan import Plan
from keyless.spec.settings import Settings
from keyless.workspaces.workspace import Workspace
from keyless_policies import transfer

_POLL_SECONDS = 0.05


async def acquire(plan: Plan, progress: Progress, ready: Callable[[RemoteSandbox], None]) -> None:
    """Calls `ready` once the sandbox runs. If it had to be started, this then lasts as long as it does."""
    assert plan.name is not None
    place = Place.of(plan.settings, plan.name)
    while True:
        remote = RemoteSandbox(place.socket)
        if about := await remote.about(touch=True):
            _check_same(plan, about)
            return ready(remote)
        with try_lock(place.lock) as held:
            if held:
                return await _own(place, plan, progress, ready)
        await _wait_for_owner(place)


async def release(place: Place, settings: Settings, progress: Progress) -> None:
    """Returns once the container is gone, and its work has been copied out."""
    async with _stopped(place):
        await settling.settle(place, settings, progress)


async def destroy(place: Place, settings: Settings, progress: Progress, *, force: bool = False) -> None:
    """If its work cannot be copied out, the workspace stays. With `force`, that is not tried."""
    async with _stopped(place):
        if not force:
            await settling.settle(place, settings, progress)
        elif record := place.read():
            await settling.look_over(place, record, Workspace(place.folder, settings, progress))
        await volumes.remove(place, settings)


@asynccontextmanager
async def _stopped(place: Place) -> AsyncIterator[None]:
    """Nothing can start it within this."""
    while True:
        with try_lock(place.lock) as held:
            if held:
                yield
                return
        await RemoteSandbox(place.socket).stop()
        await _wait_for_owner(place)


async def _wait_for_owner(place: Place) -> None:
    await trio.sleep(_POLL_SECONDS)
    with try_lock(place.lock) as held:
        if not held and {*place.sockets()} - {place.socket}:
            raise SandboxConflict(
                "it is running under another version of keyless. Stop it with that one, or send SIGTERM to "
                f"the process that `fuser {place.lock}` names. Its workspace is kept"
            )


def _check_same(plan: Plan, about: dict[str, Any]) -> None:
    ours = plan.settings.model_dump(mode="json", by_alias=True)
    differences = [
        f"another `{name}`" for name, value in ours.items() if about["settings"].get(name, value) != value
    ]
    if not transfer.same_rules(plan.policy, transfer.from_data(about["policy"])):
        differences.insert(0, "another policy")
    if differences:
        raise SandboxConflict(
            f"the sandbox {(plan.name or '')[:128]!r} is already running with {' and '.join(differences)}, "
            "and stays as it is. Stop it first: its workspace is kept"
        )


async def _own(place: Place, plan: Plan, progress: Progress, ready: Callable[[RemoteSandbox], None]) -> None:
    was_asked_to_stop = False

    def stop() -> None:
        nonlocal was_asked_to_stop
        was_asked_to_stop = True
        nursery.cancel_scope.cancel()

    # Whoever stops it makes the copy, and so sees how that goes.
    async with open_at(place, plan.name or "", plan, progress, lambda: not was_asked_to_stop) as (
        sandbox,
        remember,
    ):
        with listening(place.socket) as listener:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(Control(sandbox, stop, remember).serve, listener)
                ready(RemoteSandbox(place.socket, sandbox.run_id))
                await sandbox.until_over()
                gone = sandbox.container.gone.is_set()
                with suppress(OSError), place.messages.open("a") as messages:
                    print(sandbox.container.guest.why_gone if gone else sandbox.why_stopping, file=messages)
                nursery.cancel_scope.cancel()
