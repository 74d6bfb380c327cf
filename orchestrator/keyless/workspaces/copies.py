"""Copies between the host and one sandbox, with the paths that `cp -r` takes."""

import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from keyless.errors import DiskError, EngineError, WorkspaceError
from keyless.sandbox.backend import Machine
from keyless.sandbox.files import Files
from keyless.sandbox.furnishing import User
from keyless.sandbox.plan import Plan
from keyless.workspaces import acceptance, private
from keyless.workspaces.manifest import Baseline, Manifest
from keyless.workspaces.packing import Packer
from keyless.workspaces.unpacking import Unpacker
from keyless_gateway import Redactor

_FOLDER_OR_PARENT = 'if [ -d "$1" ]; then echo folder; else mkdir -p "${1%/*}/"; fi'
_MUST_EXIST = 'ls -dL "$1" >/dev/null && if [ -d "$1" ]; then cd "$1" && pwd -P; else readlink -f "$1"; fi'


class Copier:
    def __init__(self, plan: Plan, redactor: Redactor, machine: Machine, files: Files, user: User) -> None:
        self._plan = plan
        self._redactor = redactor
        self._machine = machine
        self._files = files
        self._user = user
        self._closed = [private.real(path) for path in private.own_files(plan)]
        self._loaded: Manifest | None = None

    async def copy_in(self, source: str, destination: str) -> list[str]:
        """Returns a note on each file that was left out."""
        top = private.real(Path(source))
        if not top.exists():
            raise WorkspaceError(f"cannot copy {source}: there is no such file or folder")
        if any(top.is_relative_to(closed) for closed in self._closed):
            raise WorkspaceError(f"cannot copy {source}: it is part of keyless's own state, settings or log")
        if _means_content(source):
            destination += "/"
        if await self._files.run(_FOLDER_OR_PARENT, destination) or destination.endswith("/"):
            folder, name = destination, "" if _means_content(source) else Path(source).name
        else:
            folder, name = posixpath.split(destination)
        packer, manifest = Packer(self._redactor, self._user, self._closed), self._manifest
        with self._lost_told():
            await self._machine.put_archive(folder, packer.pack(top, name))
        if name in ("", top.name):
            baseline = manifest.baseline(top.parent if name else top, folder)
            for parts, fingerprint in packer.sent.items():
                baseline.record(parts, fingerprint)
        manifest.redacted.update(map(str, packer.redacted))
        manifest.sent_bytes += packer.total
        return packer.notes + await self._save()

    async def copy_out(self, source: str, destination: str) -> list[str]:
        machine, manifest, target = self._machine, self._manifest, private.real(Path(destination))
        place = (await self._files.run(_MUST_EXIST, source)).decode(errors="replace")[:-1]
        folder, name = target, None if _means_content(source) else posixpath.basename(source.rstrip("/"))
        if name and not (target.is_dir() or destination.endswith("/")):
            folder, name = target.parent, target.name
        parent, own_name = posixpath.split(place) if name else (place, None)
        unpacker = Unpacker(
            folder,
            machine.disk_budget + manifest.sent_bytes if machine.disk_budget else sys.maxsize,
            self._closed,
            manifest.baseline(folder, parent) if name == own_name else Baseline(),
            self._redactor.sources,
            self._redactor,
            lambda path: acceptance.expose(self._plan.settings, [path]),
        )
        try:
            with self._lost_told():
                await unpacker.fetch(machine.get_archive, place, name)
        finally:
            problems = await self._save()
        return unpacker.notes + problems

    @property
    def _manifest(self) -> Manifest:
        if not self._loaded:
            volume = self._plan.volume
            self._loaded = Manifest.load(volume.manifest) if volume else Manifest()
        return self._loaded

    async def _save(self) -> list[str]:
        try:
            with trio.CancelScope(shield=True):
                if volume := self._plan.volume:
                    await trio.to_thread.run_sync(self._manifest.save, volume.manifest)
        except DiskError as error:
            return [str(error)]
        return []

    @contextmanager
    def _lost_told(self) -> Iterator[None]:
        try:
            yield
        except EngineError:
            self._machine.check_alive()
            raise


def _means_content(path: str) -> bool:
    return posixpath.basename(path.rstrip("/")) in (".", "..", "")
