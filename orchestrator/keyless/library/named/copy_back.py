"""`--copy-out`. It is owed from a sandbox's start until it has succeeded, and so the workspace stays until then.

It reads the volume once the sandbox is gone, so it works however that ended, and from any process.
"""

import os
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from keyless import backends
from keyless.backends.seam import Storage
from keyless.guest.client import Guest
from keyless.host.files import write_whole
from keyless.host.progress import Progress
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.library.named import volumes
from keyless.library.named.records import Place, Record
from keyless.sandbox.live import LiveSandbox
from keyless.spec.errors import DiskError, WorkspaceError
from keyless.spec.settings import Settings
from keyless.workspaces import acceptance, private
from keyless.workspaces.manifest import Manifest
from keyless.workspaces.unpacking import Unpacker
from keyless_policies.errors import KeylessError
from keyless_policies.options import WORKSPACE, Mount


class _Owed(BaseModel):
    target: Path
    disk_budget: int
    closed: list[Path]
    sources: list[Path]  # secrets' files
    mounts: list[Mount]  # those at and under /workspace


def owe(place: Place, sandbox: LiveSandbox) -> None:
    """With no `--copy-out` at this start, one that an earlier start owes still stands."""
    plan = sandbox.plan
    if plan.settings.copy_out:
        plan.settings.state_folder("exposed")  # now, as there may be no room for it later
        owed = _Owed(
            target=private.real(plan.settings.copy_out),
            disk_budget=sandbox.container.disk_budget,
            closed=list(map(private.real, private.own_files(plan))),
            sources=list(sandbox.session.redactor.sources),
            mounts=[
                each for each in sandbox.mounts.all if PurePosixPath(each.target).is_relative_to(WORKSPACE)
            ],
        )
        write_whole(place.owed, owed.model_dump_json().encode())


async def settle(place: Place, settings: Settings, progress: Progress) -> None:
    """Makes the copy, if one is owed. Hold the place's lock. Raises WorkspaceError, and then it is still owed."""
    if not (place.owed.exists() and (record := place.read())):
        return
    try:
        await _copy(_read(place), place, record, settings, progress)
    except KeylessError as error:
        name = shlex.quote(record.name)
        raise WorkspaceError(
            f"the copy out failed: {error}\nThe workspace is kept. `keyless {'rm' if record.unnamed else 'stop'} {name}` "
            f"tries again, `keyless up {name} --copy-out DIR` chooses another folder, "
            f"and `keyless rm --force {name}` gives the work up"
        ) from None
    place.owed.unlink()


def _read(place: Place) -> _Owed:
    try:
        return _Owed.model_validate_json(place.owed.read_bytes())
    except (OSError, ValidationError):
        raise WorkspaceError(f"{place.owed} is damaged") from None


async def _copy(owed: _Owed, place: Place, record: Record, settings: Settings, progress: Progress) -> None:
    for path in (owed.target, *(mount.source for mount in owed.mounts)):
        if private.real(path) != path:
            raise WorkspaceError(f"{path} has been replaced with a link")
    manifest = Manifest.load(place.manifest)
    baseline = manifest.baseline(owed.target, WORKSPACE, merges=True)
    with suppress(OSError):
        if not (owed.target.exists() and any(owed.target.iterdir())):  # cleared, to be filled anew
            baseline.prints.clear()
    unpacker = Unpacker(
        owed.target,
        owed.disk_budget + manifest.sent_bytes if owed.disk_budget else sys.maxsize,
        owed.closed,
        baseline,
        {*owed.sources, *map(Path, manifest.redacted)},
        before_writing=lambda path: acceptance.expose(settings, [path]),
    )
    is_whole = False
    try:
        async with _reading(owed, place, record, settings, progress) as guest:
            await unpacker.fetch(guest, WORKSPACE, None)
        is_whole = True
    finally:
        for note in unpacker.notes:
            progress.warn(note)
        try:
            manifest.save(place.manifest, must_be_current=is_whole)
        except DiskError as error:
            progress.warn(str(error) + f". The work is safe in {owed.target}" * is_whole)


@asynccontextmanager
async def _reading(
    owed: _Owed, place: Place, record: Record, settings: Settings, progress: Progress
) -> AsyncIterator[Guest]:
    async with backends.connect(settings, record.backend) as backend:
        if not await backend.has_volume(name := volumes.name_of(place, record)):
            raise WorkspaceError(f"this engine has no volume {name}")
        sidecar = ""
        if record.backend != backends.LOCAL:
            sidecar = await Builder(backend.images, settings, os.environ, progress).build(
                recipes.sidecar(settings)
            )
        own = {} if WORKSPACE in (mount.target for mount in owed.mounts) else {WORKSPACE: name}
        async with backend.reading(Storage(owed.mounts, own), sidecar) as guest:
            yield guest
