"""Brings a sandbox's work home: its mounts are looked over, and `--copy-out` is made.

Each is owed from a sandbox's start until it has succeeded, and the workspace stays until then. Any process can do it
once the sandbox is gone, however that ended.
"""

import os
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

import trio

from keyless import backends
from keyless.backends.seam import Storage
from keyless.guest.container import Container
from keyless.host.files import read_record, write_record
from keyless.host.progress import Progress
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.library.named import volumes
from keyless.library.named.records import Place, Record
from keyless.sandbox.live import LiveSandbox
from keyless.spec.errors import WorkspaceError
from keyless.spec.settings import Settings
from keyless.workspaces import private
from keyless.workspaces.merging import merge
from keyless.workspaces.sharing import RUN_FILE, Sharing
from keyless.workspaces.workspace import Run, Workspace
from keyless_policies.errors import KeylessError
from keyless_policies.options import WORKSPACE, Mount


@dataclass
class _CopyOut:
    target: str
    run: Run
    sources: list[str] = field(default_factory=list)  # secrets' files


def owe(place: Place, sandbox: LiveSandbox) -> None:
    """With no `--copy-out` at this start, one that an earlier start owes still stands."""
    settings = sandbox.plan.settings
    if settings.copy_out:
        settings.state_folder("exposed")  # now, as there may be no room for it later
        sources = list(map(str, sandbox.session.redactor.sources))
        owed = _CopyOut(str(private.real(settings.copy_out)), sandbox.sharing.workspace.run, sources)
        write_record(place.owed, asdict(owed))


def is_settled(place: Place) -> bool:
    return not (place.owed.exists() or (place.folder / RUN_FILE).exists())


async def settle_live(place: Place, sandbox: LiveSandbox, *, copies_out: bool) -> None:
    """The quick way, through the sandbox's own guest. Whatever fails here, `settle` tries again and tells of."""
    sharing = sandbox.sharing
    with suppress(KeylessError, OSError):
        await sandbox.stop_watching()
        await sandbox.container.end_processes()
        await sharing.sweep(is_last=True)
        with sharing.workspace.progress.interruptible():
            await _finish_run(place, sharing, sandbox.container)
            if copies_out and place.owed.exists():
                await _copy_out(place, sharing.workspace, sandbox.container)


async def settle(place: Place, settings: Settings, progress: Progress, *, copies_out: bool = True) -> None:
    """Hold the place's lock. Raises WorkspaceError, and then it is still owed."""
    if not (record := place.read()):
        return
    workspace, what = Workspace(place.folder, settings, progress), "bringing the commits home"
    try:
        if sharing := await look_over(place, record, workspace):
            with progress.interruptible():
                if workspace.run.shares or not record.unnamed or place.owed.exists():
                    async with _reading(place, record, workspace, whole=False) as container:
                        await _finish_run(place, sharing, container)
                else:
                    sharing.conclude([])
        if copies_out and place.owed.exists():
            what, workspace.run = "the copy out", _read(place).run
            with progress.interruptible():
                async with _reading(place, record, workspace, whole=True) as container:
                    await _copy_out(place, workspace, container)
        if progress.was_interrupted and not is_settled(place):
            raise WorkspaceError("it was interrupted")
    except (KeylessError, OSError) as error:
        name = shlex.quote(record.name)
        elsewhere = f"`keyless up {name} --copy-out DIR` chooses another folder, " * place.owed.exists()
        raise WorkspaceError(
            f"{what} failed: {error}\nThe workspace is kept. `keyless {'rm' if record.unnamed else 'stop'} {name}` "
            f"tries again, {elsewhere}and `keyless rm --force {name}` gives the work up"
        ) from None


async def look_over(place: Place, record: Record, workspace: Workspace) -> Sharing | None:
    """Makes the mounted folders safe for git, if a run has left that undone."""
    if sharing := Sharing.left_in(workspace):
        try:
            async with backends.connect(workspace.settings, record.backend) as backend:
                await backend.remove_sandbox(workspace.run.id)
        finally:
            with trio.CancelScope(shield=True):
                await sharing.sweep(is_last=True)
    return sharing


async def _finish_run(place: Place, sharing: Sharing, container: Container) -> None:
    workspace = sharing.workspace
    try:
        await sharing.finish(container)
        await sharing.collect_changes(container)
    finally:
        workspace.save_changes()
    others = (
        read_record(each.folder / RUN_FILE, Run) for each in Place.all(workspace.settings) if each != place
    )
    sharing.conclude(list(filter(None, others)))


def _read(place: Place) -> _CopyOut:
    if not (owed := read_record(place.owed, _CopyOut)):
        raise WorkspaceError(f"{place.owed} is damaged")
    return owed


async def _copy_out(place: Place, workspace: Workspace, container: Container) -> None:
    owed, manifest = _read(place), workspace.manifest
    if private.real(target := Path(owed.target)) != target:
        raise WorkspaceError(f"{target} has been replaced with a link")
    baseline = manifest.baseline(target, WORKSPACE, merges=True)
    with suppress(OSError):
        if not (target.exists() and any(target.iterdir())):  # cleared, to be filled anew
            baseline.prints.clear()
            manifest.stamped_for = ""
    unpacker, is_whole = workspace.unpacker(target, baseline, list(map(Path, owed.sources))), False
    mounted = [
        mounted for _, mounted, _ in owed.run.mounts if PurePosixPath(mounted).is_relative_to(WORKSPACE)
    ]
    try:
        manifest.agree(
            target, await merge(workspace, container, unpacker, WORKSPACE, None, WORKSPACE, mounted)
        )
        is_whole = True
    finally:
        for note in unpacker.notes:
            workspace.note(note)
        workspace.save_changes()
        await workspace.save_manifest(
            must_be_current=is_whole, consolation=f". The work is safe in {target}" * is_whole
        )
    place.owed.unlink()


@asynccontextmanager
async def _reading(
    place: Place, record: Record, workspace: Workspace, *, whole: bool
) -> AsyncIterator[Container]:
    """Only a copy needs the user's own folders."""
    settings, users = (
        workspace.settings,
        {share.target for share in workspace.run.shares if "" not in share.covered},
    )
    mounts = [
        Mount(source=Path(source), target=target, read_only=read_only or target in users)
        for source, target, read_only in workspace.run.mounts
        if (whole or target not in users) and os.path.lexists(source)
    ]
    for mount in (each for each in mounts if private.real(each.source) != each.source):
        raise WorkspaceError(f"{mount.source} has been replaced with a link")
    async with backends.connect(settings, record.backend) as backend:
        name = volumes.name_of(place, record)
        has_volume = bool(record.volume) and await backend.has_volume(name)
        if whole and not has_volume:
            raise WorkspaceError(f"this engine has no volume {name}")
        sidecar = ""
        if record.backend != backends.LOCAL:
            sidecar = await Builder(backend, settings, os.environ, workspace.progress).build(
                recipes.sidecar(settings)
            )
        own = {WORKSPACE: name} if has_volume and WORKSPACE not in users else {}
        async with backend.reading(Storage(mounts, own), sidecar) as container:
            container.disk_budget = workspace.run.disk_budget
            yield container
