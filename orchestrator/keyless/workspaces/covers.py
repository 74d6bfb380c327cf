"""What lies over a mounted folder: folders and files of ours, in place of those that a sandbox must not have."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio

from keyless.backends import names
from keyless.guest.program import trees
from keyless.host.files import writing
from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import WorkspaceError
from keyless.spec.furniture import User
from keyless.workspaces import private
from keyless.workspaces.defusing import Defuser, is_dot_git
from keyless.workspaces.git.exchange import Pairing
from keyless.workspaces.git.onhost import OnHost, run_by_git
from keyless.workspaces.git.repositories import Repositories
from keyless.workspaces.git.subfolder import Subfolder
from keyless.workspaces.search import Search, object_stores
from keyless.workspaces.survey import Survey
from keyless_policies.options import Mount

GIT_FOLDER = "/.keyless-git"

_MOST_COVERS = 500


@dataclass
class Share:
    """A mounted folder, as it was when its sandbox started. Names are from that folder."""

    source: str
    target: str
    read_only: bool
    covered: dict[str, int] = field(
        default_factory=dict
    )  # the inode of each, as the sandbox can rename its folder
    secret: list[str] = field(default_factory=list)  # those that it must not see
    copies: dict[str, str] = field(default_factory=dict)  # where we keep each cover whose changes come back
    stamps: dict[str, dict[str, str]] = field(default_factory=dict)  # of those, as they were made
    guarded: dict[str, int] = field(default_factory=dict)  # what git runs, with the inode of its folder
    trusted: dict[str, str] = field(default_factory=dict)
    made: list[str] = field(default_factory=list)  # the empty folders that mounts needed
    since: int = field(default_factory=time.time_ns)

    def is_covered(self, name: str) -> bool:
        return any(name == each or name.startswith(f"{each}/") for each in self.covered)


@dataclass
class Covers:
    """Each lies in a folder that only we can write to, so no sandbox can swap it for a link."""

    store: Path
    user: User
    repositories: Repositories
    search: Search
    mounts: dict[str, Mount] = field(default_factory=dict)  # by target

    async def lay(self, mount: Mount, survey: Survey) -> Share:
        share = Share(str(mount.source), mount.target, mount.read_only)
        with writing(self.store):
            if "" in survey.bare and (host := await OnHost.at(mount.source)):
                await self._private_git(
                    share, survey, "", host, is_bare=not is_dot_git(Path(mount.target).name)
                )
                return share
            for folder, host in survey.repositories.items():
                await self._cover_git(share, survey, folder, host)
            for name in survey.bare:
                if host := await OnHost.at(survey.path(name)):
                    await self.search.history(host, None)
            share.trusted = {
                name: Defuser(mount.source, {}, print).digest(name) or "" for name in survey.bare
            }
            for each in () if share.read_only else await run_by_git(survey.holders()):
                if survey.top in each.parents:
                    share.guarded[str(each.relative_to(survey.top))] = 0
            await trio.to_thread.run_sync(self._cover_files, share, survey)
            self.repositories.protect(map(survey.path, share.secret + survey.own))
        if len(self.mounts) > _MOST_COVERS:
            raise WorkspaceError(
                f"over {_MOST_COVERS} files in {mount.source} would have to be covered: --hide their folder, or use --copy"
            )
        return share

    def _cover_files(self, share: Share, survey: Survey) -> None:
        redactor = self.search.redactor
        for name in survey.hidden:
            if not survey.path(name).is_symlink():
                self._cover(
                    share,
                    survey,
                    name,
                    self._new("covers", survey, name, is_folder=survey.path(name).is_dir()),
                    is_secret=True,
                    read_only=True,
                )
        for name in survey.own:
            self._mount_point(share, survey, name)
            self._cover(share, survey, name, self._new("own", survey, name, is_folder=True))
        sources = [
            "/".join(path.relative_to(survey.top).parts)
            for path in redactor.sources
            if path.is_relative_to(survey.top)
        ]
        with_values = [
            *self.search.files(survey.top, survey.listing, survey.listed_at),
            *filter(survey.listing.__contains__, sources),
        ]
        for name in dict.fromkeys([*survey.masked, *with_values]):
            copy = self._new("covers", survey, name)
            self._write(copy, survey, name)
            self._cover(share, survey, name, copy, is_secret=True)
            share.copies[name] = str(copy)
            survey.notes += [
                f"{survey.path(name)} holds a real value, so the sandbox sees a copy with its placeholder"
            ] * (name not in survey.masked)
        for name in sorted(share.guarded):
            if share.is_covered(name):
                del share.guarded[name]
                continue
            self._mount_point(share, survey, name)
            share.guarded[name] = survey.path(name).parent.stat().st_ino
            self._cover(
                share,
                survey,
                name,
                copy := self._new("covers", survey, name, is_folder=survey.path(name).is_dir()),
            )
            share.copies[name] = str(copy)
            if copy.is_dir():
                shutil.copytree(
                    survey.path(name),
                    copy,
                    symlinks=True,
                    dirs_exist_ok=True,
                    copy_function=self._redacted_copy,
                )
            else:
                self._redacted_copy(str(survey.path(name)), str(copy))
        for name, each in share.copies.items():
            self._give(Path(each))
            share.stamps[name] = trees.listing(each)

    def _write(self, copy: Path, survey: Survey, name: str) -> None:
        path, redactor = survey.path(name), self.search.redactor
        if name in survey.masked:
            copy.write_bytes(survey.masked[name])
        elif path in redactor.sources:
            copy.write_bytes(clean := redactor.source(path, path.read_bytes()) or b"")
            survey.notes += [
                f"{path} is empty in the sandbox: a secret is read from it, and cannot be taken out"
            ] * (not clean)
        else:
            self._redacted_copy(str(path), str(copy))
        with suppress(OSError):
            shutil.copystat(path, copy)

    def _redacted_copy(self, source: str, copy: str) -> None:
        with private.open_file(source) as file, Path(copy).open("wb") as written:
            for chunk in self.search.redactor.stream(iter(partial(file.read, CHUNK_BYTES), b"")):
                trio.from_thread.check_cancelled()
                written.write(chunk)
        shutil.copystat(source, copy)

    async def _cover_git(self, share: Share, survey: Survey, folder: str, host: OnHost | None) -> None:
        name = f"{folder}/.git".lstrip("/")
        if (path := survey.path(name)).is_symlink():
            raise WorkspaceError(f"{path} is a link, which a mount cannot cover: use --copy")
        if isinstance(host, Subfolder):
            self._mount_point(share, survey, name)
        if not host:
            return self._cover(
                share,
                survey,
                name,
                self._new("covers", survey, name, is_folder=path.is_dir()),
                read_only=True,
            )
        await self._private_git(share, survey, name, host)

    async def _private_git(
        self, share: Share, survey: Survey, name: str, host: OnHost, *, is_bare: bool = False
    ) -> None:
        folder, key = name.rpartition("/")[0], self._key(survey, name)
        own, is_pointer = self.store / "git" / key, survey.path(name).is_file()
        git_dir = f"{GIT_FOLDER}/{key}/git" if is_pointer else survey.place(name)
        below = host.below if isinstance(host, Subfolder) else ""
        if not (own.exists() and (pairing := self.repositories.find(survey.path(folder), git_dir))):
            pairing = Pairing(
                str(survey.path(folder)),
                git_dir,
                "mount",
                host_git_dir=str(host.git_dir),
                shared_at=survey.place(folder),
                below=below,
                borrows=not below,
            )
            pairing.seen_as = host.seen_as if isinstance(host, Subfolder) else {}
            shutil.rmtree(own, ignore_errors=True)
            own.mkdir(parents=True)
            await self.repositories.seed(
                host, pairing, own, survey.withheld_from(folder), self.search, is_bare=is_bare
            )
            if pairing.borrows:
                (own / "objects/info/alternates").write_text(f"{GIT_FOLDER}/{key}/objects\n")
        self._give(own)
        pairing.returns, pairing.kind = not share.read_only, "mount"
        if is_pointer:
            (pointer := self._new("covers", survey, name)).write_text(f"gitdir: {git_dir}\n")
            self._cover(share, survey, name, pointer, read_only=True)
        else:
            share.covered[name] = survey.path(name).lstat().st_ino
        self.mounts[git_dir] = Mount(
            source=own, target=git_dir
        )  # always writable, to take the host's commits
        if pairing.borrows:
            await self._lend_objects(host, f"{GIT_FOLDER}/{key}")

    async def _lend_objects(self, host: OnHost, place: str) -> None:
        await self.search.history(host, None)
        own, *borrowed = object_stores(private.real(host.common / "objects"))
        lent = {f"{place}/objects": own, **{str(each): each for each in borrowed}}
        if (large := host.common / "lfs/objects").is_dir():  # where Git LFS looks, beside an alternate
            lent[f"{place}/lfs/objects"], since = large, time.time_ns()
            for name in await trio.to_thread.run_sync(
                lambda: self.search.files(large, trees.listing(str(large)), since)
            ):
                raise WorkspaceError(
                    f"{large / name} holds a real value: replace that key, or pass --hide .git"
                )
        self.mounts |= {
            target: Mount(source=source, target=target, read_only=True) for target, source in lent.items()
        }

    def _cover(
        self,
        share: Share,
        survey: Survey,
        name: str,
        cover: Path,
        *,
        is_secret: bool = False,
        read_only: bool = False,
    ) -> None:
        share.covered[name] = survey.path(name).lstat().st_ino
        share.secret += [name] * is_secret
        place = survey.place(name)
        self.mounts[place] = Mount(
            source=cover, target=place, read_only=read_only or (share.read_only and name not in survey.own)
        )

    def _mount_point(self, share: Share, survey: Survey, name: str) -> None:
        """The engine would make it, but as root's."""
        path = survey.path(name)
        if private.real(path) != path:
            raise WorkspaceError(
                f"{path} is reached by a link, so it cannot be covered: name where that leads"
            )
        for missing in [each for each in reversed([path, *path.parents]) if not each.exists()]:
            missing.mkdir()
            with suppress(OSError):
                os.chown(missing, missing.parent.stat().st_uid, missing.parent.stat().st_gid)
            share.made.append(str(missing.relative_to(survey.top)))

    def _new(self, kind: str, survey: Survey, name: str, *, is_folder: bool = False) -> Path:
        (path := self.store / kind / self._key(survey, name)).parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(exist_ok=True) if is_folder else path.touch()
        path.chmod(0o755 if is_folder else 0o644)
        self._give(path, is_deep=False)
        return path

    def _key(self, survey: Survey, name: str) -> str:
        return names.digest([str(survey.top), survey.place(name)])

    def _give(self, top: Path, *, is_deep: bool = True) -> None:
        """To the sandbox's user. One who is not root can only open it to all, within our private folder."""
        if self.user.uid in (0, os.getuid()):
            return
        for name, stamp in (
            trees.listing(str(top)) if is_deep else {"": "d" if top.is_dir() else "f"}
        ).items():
            if not os.getuid():
                os.chown(top / name, self.user.uid, self.user.gid, follow_symlinks=False)
            elif stamp[0] != "l":
                with suppress(PermissionError):
                    (top / name).chmod((top / name).stat().st_mode | (0o777 if stamp[0] == "d" else 0o666))
