"""Opens a sandbox on a workspace that outlasts it: a named one's, or one whose work has yet to come home."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import trio

from keyless import backends
from keyless.host.files import read_record, try_lock
from keyless.host.progress import Progress
from keyless.host.text import printable
from keyless.library.named import heir, remembering, running, settling, volumes
from keyless.library.named.records import Place
from keyless.sandbox.live import LiveSandbox
from keyless.sandbox.opening import open_sandbox
from keyless.spec.errors import DiskError, EngineError, SandboxConflict, WorkspaceError
from keyless.spec.plan import Plan
from keyless.workspaces import private
from keyless.workspaces.mounts import Mounts
from keyless.workspaces.sharing import RUN_FILE
from keyless.workspaces.workspace import Run
from keyless_policies.errors import KeylessError


@asynccontextmanager
async def open_unnamed(plan: Plan, progress: Progress) -> AsyncIterator[LiveSandbox]:
    """If it shares a folder, it has a name until its work is safe on the host."""
    settings = plan.settings
    if not (settings.copy_in or settings.copy_out or settings.mount):
        async with open_sandbox(plan, progress, running.reachable) as sandbox:
            yield sandbox
        return
    Mounts(plan, lambda _: None)  # what it refuses may be the state folder, so this comes before that is made
    place = Place.of(settings, name := f"run-{os.urandom(4).hex()}")
    with try_lock(place.lock):
        try:
            async with open_at(place, name, plan, progress) as (sandbox, _):
                yield sandbox
        finally:
            if settling.is_settled(place):
                with trio.CancelScope(shield=True), suppress(EngineError):
                    await volumes.remove(place, settings)


@asynccontextmanager
async def open_at(
    place: Place, name: str, plan: Plan, progress: Progress, copies_out: Callable[[], bool] = lambda: True
) -> AsyncIterator[tuple[LiveSandbox, Callable[[], None]]]:
    """Hold the place's lock. With the sandbox comes what to call when it has new placeholders."""
    settings, earlier, backend = plan.settings, place.read(), backends.chosen(plan.settings)
    record = earlier or place.new_record(name, backend)
    if record.backend != backend:
        raise SandboxConflict(
            f"the workspace of {record.name!r} belongs to --backend {record.backend}: pass that, or remove it"
        )

    def remember() -> None:
        record.started, record.root, record.options, record.forgotten = (
            True,
            settings.root,
            options,
            forgotten,
        )
        record.uid, record.image = sandbox.mounts.user.uid, sandbox.image.id
        record.placeholders |= sandbox.session.placeholders
        if record != place.read():
            place.write(record)

    options, forgotten = remembering.without_secrets(plan.given)
    forgotten = list(dict.fromkeys([*forgotten, *plan.lacking]))
    if (
        record.started
        and not record.unnamed
        and (changes := list(remembering.differences(record.options, options)))
    ):
        progress.warn(printable(f"its options have changed: {', '.join(changes)}"))
    await _settle_what_was_left(place, plan, progress)
    record.volume = record.volume or place.new_record(name, backend).volume
    record.salt = record.salt or os.urandom(16).hex() * (plan.name is not None)
    record.unnamed, is_ready, ending = plan.name is None, False, ""
    with heir.appointed(settings, place, is_needed=bool(settings.mount)):
        try:
            volume = await volumes.claim(place, record, settings, progress)
            plan = replace(
                plan, volume=volume, store=place.folder, placeholders=record.placeholders, salt=record.salt
            )
            async with open_sandbox(plan, progress, running.reachable) as sandbox:
                settling.owe(place, sandbox)
                remember()
                is_ready = True
                try:
                    yield sandbox, remember
                finally:
                    with suppress(DiskError):  # a reload's placeholders are not worth the work that waits
                        remember()
                    with trio.CancelScope(shield=True):
                        await settling.settle_live(place, sandbox, copies_out=copies_out())
        except KeylessError as error:
            ending = f"{error}\n"
            raise
        finally:
            with trio.CancelScope(shield=True):
                try:
                    await settling.settle(place, settings, progress, copies_out=is_ready and copies_out())
                except WorkspaceError as error:
                    raise WorkspaceError(f"{ending}{error}") from None
                if not (earlier or is_ready):
                    with suppress(EngineError):
                        await volumes.remove(place, settings)


async def _settle_what_was_left(own: Place, plan: Plan, progress: Progress) -> None:
    """By a run on these folders whose owner and heir both died, as in a power cut."""
    await settling.settle(own, plan.settings, progress, copies_out=False)
    wanted = [
        private.real(each)
        for each in (plan.settings.copy_in, *(mount.source for mount in plan.settings.mount))
        if each
    ]
    for place in Place.all(plan.settings) if wanted else ():
        run = read_record(place.folder / RUN_FILE, Run) or Run()
        sources = [Path(share.source) for share in run.shares]
        if any(one.is_relative_to(other) or other.is_relative_to(one) for one in wanted for other in sources):
            await heir.inherit(place, plan.settings, progress)
