"""Copies between the host and one sandbox, with the paths that `cp -r` takes."""

import posixpath
from contextlib import suppress
from pathlib import Path

from keyless.guest.container import Container
from keyless.spec.errors import WorkspaceError
from keyless.workspaces import private
from keyless.workspaces.defusing import is_dot_git
from keyless.workspaces.git.exchange import Pairing
from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.subfolder import Subfolder
from keyless.workspaces.manifest import Baseline
from keyless.workspaces.masks import Masker
from keyless.workspaces.merging import merge
from keyless.workspaces.packing import Packer
from keyless.workspaces.search import Search
from keyless.workspaces.survey import Survey
from keyless.workspaces.workspace import Workspace


class Copier:
    def __init__(self, workspace: Workspace, search: Search, masker: Masker, container: Container) -> None:
        self._workspace = workspace
        self._search = search
        self._masker = masker
        self._container = container

    async def copy_in(self, source: str, destination: str, *, is_first: bool = False) -> None:
        """`is_first`: it fills a new workspace, in which nothing has run."""
        workspace, guest, top = self._workspace, self._container.guest, private.real(Path(source))
        if not top.exists():
            raise WorkspaceError(f"cannot copy {source}: there is no such file or folder")
        if any(top.is_relative_to(closed) for closed in workspace.closed):
            raise WorkspaceError(f"cannot copy {source}: it is part of keyless's own state, settings or log")
        is_folder = destination.endswith("/") or _means_content(source)
        with suppress(FileNotFoundError):
            is_folder = is_folder or (await guest.status(destination)).is_folder
        if is_folder:
            folder, name = destination, "" if _means_content(source) else Path(source).name
        else:
            folder, name = posixpath.split(destination)
        target, redactor = posixpath.normpath(posixpath.join(folder, name)), self._search.redactor
        survey = await Survey.of(
            top, target, workspace.settings, workspace.closed, workspace.progress, may_be_part=is_first
        )
        await survey.mask(redactor, self._masker)
        await self._copy_repositories(survey, is_first)
        listing = {
            each: stamp
            for each, stamp in survey.listing.items()
            if not (each.endswith(("t", "T")) and is_dot_git(posixpath.basename(each)))
        }
        with workspace.progress.meter(f"copying {top} in") as count:
            packer = Packer(redactor, masked=survey.masked, count=count)
            await guest.put_tree(folder, packer.pack(top, name, listing))
        manifest = workspace.manifest
        if name in ("", top.name):
            manifest.baseline(top.parent if name else top, folder).record_all(packer.sent)
        manifest.redacted.update(packer.redacted)
        manifest.absent.update(map(survey.place, (*survey.hidden, *survey.own)))
        workspace.repositories.protect(
            [*map(Path, packer.redacted), *map(survey.path, survey.withheld_from(""))]
        )
        manifest.sent_bytes += packer.total
        if is_first:
            manifest.agree(top, await guest.list_tree(folder, pruned_names=[".git"]))
        for note in (*survey.notes, *packer.notes):
            workspace.progress.warn(note)
        await workspace.save_manifest()

    async def copy_out(self, source: str, destination: str) -> list[str]:
        workspace, container, target = self._workspace, self._container, private.real(Path(destination))
        place = (await container.guest.status(source)).path
        folder, name = target, None if _means_content(source) else posixpath.basename(source.rstrip("/"))
        if name and not (target.is_dir() or destination.endswith("/")):
            folder, name = target.parent, target.name
        parent, own_name = posixpath.split(source.rstrip("/")) if name else (source, None)
        baseline = workspace.manifest.baseline(folder, parent) if name == own_name else Baseline()
        unpacker = workspace.unpacker(folder, baseline, self._search.redactor.sources)
        unpacker.redactor = self._search.redactor
        try:
            await merge(workspace, container, unpacker, place, name, source)
        finally:
            await workspace.save_manifest()
        return unpacker.notes

    async def _copy_repositories(self, survey: Survey, is_first: bool) -> None:
        for name in survey.bare:
            if bare := await OnHost.at(survey.path(name)):
                await self._search.history(bare, None)
        for folder, host in survey.repositories.items():
            if not host:
                survey.notes.append(
                    f"left out {survey.path(folder) / '.git'}: git does not take it for a repository"
                )
                continue
            pairing = Pairing(
                str(survey.path(folder)), f"{survey.place(folder)}/.git", "copy" if is_first else "once"
            )
            if isinstance(host, Subfolder):
                pairing.below, pairing.seen_as = host.below, host.seen_as
            await self._workspace.repositories.copy_in(
                self._container, host, pairing, survey.withheld_from(folder), self._search
            )


def _means_content(path: str) -> bool:
    return posixpath.basename(path.rstrip("/")) in (".", "..", "")
