"""Opens a sandbox on a workspace that outlasts it: a named one's, or one that has yet to be copied out."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import trio

from keyless import backends
from keyless.host.files import try_lock
from keyless.host.progress import Progress
from keyless.library.named import copy_back, volumes
from keyless.library.named.records import Place
from keyless.sandbox.live import LiveSandbox
from keyless.sandbox.opening import open_sandbox
from keyless.spec.errors import DiskError, EngineError, SandboxConflict, WorkspaceError
from keyless.spec.plan import Plan
from keyless_policies.errors import KeylessError


@asynccontextmanager
async def open_unnamed(plan: Plan, progress: Progress) -> AsyncIterator[LiveSandbox]:
    """With `copy_out`, it has a name until its work is safe on the host."""
    if not plan.settings.copy_out:
        async with open_sandbox(plan, progress) as sandbox:
            yield sandbox
        return
    place = Place.of(plan.settings, name := f"run-{os.urandom(4).hex()}")
    with try_lock(place.lock):
        try:
            async with open_at(place, name, plan, progress) as (sandbox, _):
                yield sandbox
        finally:
            if not place.owed.exists():
                with trio.CancelScope(shield=True), suppress(EngineError):
                    await volumes.remove(place, plan.settings)


@asynccontextmanager
async def open_at(
    place: Place, name: str, plan: Plan, progress: Progress, copies_back: Callable[[], bool] = lambda: True
) -> AsyncIterator[tuple[LiveSandbox, Callable[[], None]]]:
    """Hold the place's lock. With the sandbox comes what to call when it has new placeholders."""
    earlier = place.read()
    backend = backends.chosen(plan.settings)
    record = earlier or place.new_record(name, backend)
    if record.backend != backend:
        raise SandboxConflict(
            f"the workspace of {record.name!r} belongs to --backend {record.backend}: pass that, or remove it"
        )

    def remember() -> None:
        record.started, record.root = True, plan.settings.root
        record.placeholders |= sandbox.session.placeholders
        if record != place.read():
            place.write(record)

    record.unnamed, is_ready, ending = plan.name is None, False, ""
    try:
        volume = await volumes.claim(place, record, plan.settings, progress)
        async with open_sandbox(
            replace(plan, volume=volume, placeholders=record.placeholders), progress
        ) as sandbox:
            copy_back.owe(place, sandbox)
            remember()
            is_ready = True
            try:
                yield sandbox, remember
            finally:
                with suppress(DiskError):  # a reload's placeholders are not worth the work that waits
                    remember()
    except KeylessError as error:
        ending = f"{error}\n"
        raise
    finally:
        with trio.CancelScope(shield=True):
            if not (earlier or is_ready):
                with suppress(EngineError):
                    await volumes.remove(place, plan.settings)
            elif is_ready and copies_back():
                try:
                    await copy_back.settle(place, plan.settings, progress)
                except WorkspaceError as error:
                    raise WorkspaceError(f"{ending}{error}") from None
