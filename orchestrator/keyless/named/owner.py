"""Starts, stops and removes named sandboxes. Whoever holds a name's lock owns it."""

import shutil
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import trio

from keyless.engines.clients import default_backend
from keyless.engines.engine import Engine
from keyless.errors import EngineError, SandboxConflict
from keyless.hostfiles import try_lock
from keyless.images.progress import Progress
from keyless.named.control import Control, listening
from keyless.named.messages import Head
from keyless.named.records import Place, Record
from keyless.named.remote import Remote
from keyless.sandbox.live import LiveSandbox
from keyless.sandbox.opening import open_sandbox
from keyless.sandbox.plan import Plan, Volume
from keyless_policies import transfer

_POLL_SECONDS = 0.05


async def acquire(plan: Plan, progress: Progress, ready: Callable[[Remote], None]) -> None:
    """Calls `ready` once the sandbox runs. If it had to be started, this then lasts as long as it does."""
    assert plan.name is not None
    place = Place.of(plan.settings, plan.name)
    while True:
        remote = Remote(place.socket)
        if about := await remote.about(touch=True):
            _check_same(plan, about)
            return ready(remote)
        with try_lock(place.lock) as held:
            if held:
                return await _own(place, plan, progress, ready)
        await trio.sleep(_POLL_SECONDS)


async def release(place: Place, then: Callable[[], Awaitable[None]] | None = None) -> None:
    """Returns once the container is gone. Nothing can start it while `then` runs."""
    while True:
        with try_lock(place.lock) as held:
            if held:
                return await then() if then else None
        await Remote(place.socket).stop()
        await trio.sleep(_POLL_SECONDS)


async def destroy(place: Place) -> None:
    await release(place, partial(_remove, place))


def _check_same(plan: Plan, about: Head) -> None:
    ours = plan.settings.model_dump(mode="json", by_alias=True)
    differences = [
        f"another `{name}`" for name, value in ours.items() if about["settings"].get(name, value) != value
    ]
    if not transfer.same_rules(plan.policy, transfer.from_data(about["policy"])):
        differences.insert(0, "another policy")
    if differences:
        raise SandboxConflict(
            f"the sandbox {(plan.name or '')[:128]!r} is already running with {' and '.join(differences)}, "
            "and stays as it is. Stop or release it first: its workspace is kept"
        )


async def _own(place: Place, plan: Plan, progress: Progress, ready: Callable[[Remote], None]) -> None:
    earlier = place.read()
    backend = plan.settings.backend or default_backend()
    record = earlier or place.new_record(plan.name or "", backend)
    if record.backend != backend:
        raise SandboxConflict(
            f"the workspace of {record.name!r} belongs to --backend {record.backend}: pass that, or remove it"
        )

    def remember(sandbox: LiveSandbox) -> None:
        record.started, record.root = True, plan.settings.root
        record.placeholders |= {
            name: text.decode() for name, text in sandbox.session.vault.placeholders.items()
        }
        place.write(record)

    volume = await _claim_volume(place, record, progress)
    try:
        plan = replace(plan, volume=volume, placeholders=record.placeholders)
        async with open_sandbox(plan, progress) as sandbox:
            remember(sandbox)
            try:
                await _serve(place, sandbox, partial(remember, sandbox), ready)
            finally:
                remember(sandbox)
    finally:
        if not earlier and not record.started:
            with trio.CancelScope(shield=True), suppress(EngineError):
                await _remove(place)


async def _serve(
    place: Place, sandbox: LiveSandbox, remember: Callable[[], None], ready: Callable[[Remote], None]
) -> None:
    with listening(place.socket) as listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Control(sandbox, nursery.cancel_scope.cancel, remember).serve, listener)
            ready(Remote(place.socket, sandbox.run_id))
            await sandbox.until_idle_or_lost()
            gone = sandbox.machine.gone.is_set()
            with suppress(OSError), place.messages.open("a") as messages:
                print(sandbox.machine.why_gone if gone else sandbox.why_stopping, file=messages)
            nursery.cancel_scope.cancel()


async def _claim_volume(place: Place, record: Record, progress: Progress) -> Volume:
    place.messages.unlink(missing_ok=True)
    if record.backend == "unsafe-local":
        place.write(record)
        (folder := place.folder / "workspace").mkdir(exist_ok=True)
        return Volume(str(folder), is_new=not record.started, was_roots=False)
    with closing(await Engine.connect(record.backend)) as engine:
        await _remove_leftovers(engine, record)
        exists = bool(await engine.find(engine.api.inspect_volume, record.volume))
        if record.started and not exists:
            progress.warn(f"this engine has no volume {record.volume}, so the workspace starts empty")
        place.write(record)
        if not exists:
            await engine.call(engine.api.create_volume, record.volume, labels={"keyless.role": "workspace"})
    return Volume(record.volume, is_new=not (exists and record.started), was_roots=record.root)


async def _remove(place: Place) -> None:
    if (record := place.read()) and record.backend != "unsafe-local":
        with closing(await Engine.connect(record.backend)) as engine:
            await _remove_leftovers(engine, record)
            await engine.find(engine.api.remove_volume, record.volume)
    shutil.rmtree(place.folder, ignore_errors=True)


async def _remove_leftovers(engine: Engine, record: Record) -> None:
    """We hold the lock, so a container of ours that uses the volume has lost its owner."""
    ours = {"volume": record.volume, "label": "keyless.role=sandbox"}
    for container in await engine.call(engine.api.containers, all=True, filters=ours):
        await engine.remove(container["Id"])
