"""Copies between the host and one sandbox, with the paths that `cp -r` takes."""

import posixpath
import sys
from contextlib import suppress
from pathlib import Path

import trio

from keyless.guest.container import Container
from keyless.spec.errors import DiskError, WorkspaceError
from keyless.spec.plan import Plan
from keyless.workspaces import acceptance, private
from keyless.workspaces.manifest import Baseline, Manifest
from keyless.workspaces.packing import Packer
from keyless.workspaces.unpacking import Unpacker
from keyless_gateway import Redactor


class Copier:
    def __init__(self, plan: Plan, redactor: Redactor, container: Container) -> None:
        self._plan = plan
        self._redactor = redactor
        self._container = container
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
        guest, is_folder = self._container.guest, destination.endswith("/")
        with suppress(FileNotFoundError):
            is_folder = is_folder or (await guest.status(destination)).is_folder
        if is_folder:
            folder, name = destination, "" if _means_content(source) else Path(source).name
        else:
            folder, name = posixpath.split(destination)
        packer, manifest = Packer(self._redactor, self._closed), self._manifest
        await guest.put_tree(folder, packer.pack(top, name))
        if name in ("", top.name):
            baseline = manifest.baseline(top.parent if name else top, folder)
            for parts, fingerprint in packer.sent.items():
                baseline.record(parts, fingerprint)
        manifest.redacted.update(map(str, packer.redacted))
        manifest.sent_bytes += packer.total
        return packer.notes + await self._save()

    async def copy_out(self, source: str, destination: str) -> list[str]:
        container, manifest, target = self._container, self._manifest, private.real(Path(destination))
        place = (await container.guest.status(source)).path
        folder, name = target, None if _means_content(source) else posixpath.basename(source.rstrip("/"))
        if name and not (target.is_dir() or destination.endswith("/")):
            folder, name = target.parent, target.name
        parent, own_name = posixpath.split(source.rstrip("/")) if name else (source, None)
        unpacker = Unpacker(
            folder,
            container.disk_budget + manifest.sent_bytes if container.disk_budget else sys.maxsize,
            self._closed,
            manifest.baseline(folder, parent) if name == own_name else Baseline(),
            self._redactor.sources,
            self._redactor,
            lambda path: acceptance.expose(self._plan.settings, [path]),
        )
        try:
            await unpacker.fetch(container.guest, place, name)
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


def _means_content(path: str) -> bool:
    return posixpath.basename(path.rstrip("/")) in (".", "..", "")
