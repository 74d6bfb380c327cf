"""One look at a folder that is to be shared: what goes in as it is, and what must not."""

import os
import platform
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

import trio
from pathspec import GitIgnoreSpec

from keyless.backends import names
from keyless.guest.program import trees
from keyless.host.files import read_record, write_record
from keyless.host.progress import Progress
from keyless.spec.errors import DiskError, WorkspaceError
from keyless.spec.settings import Settings
from keyless.workspaces import masks
from keyless.workspaces.defusing import is_dot_git, is_git_folder
from keyless.workspaces.git.onhost import OnHost, staged_version
from keyless.workspaces.git.subfolder import Subfolder
from keyless_gateway import Redactor

MOST_REPOSITORIES = 100

_MASKED, _MADE_INSIDE = "\0masked", "\0made inside"
_MOST_NAMED, _MOST_ASKED = 8, 500


@dataclass
class Survey:
    """Names are from the folder, whose own is empty."""

    top: Path
    target: str
    settings: Settings
    listing: dict[str, str] = field(
        default_factory=dict
    )  # without what is in hidden and own folders, or in .git
    listed_at: int = field(default_factory=time.time_ns)
    hidden: list[str] = field(default_factory=list)
    own: list[str] = field(default_factory=list)
    repositories: dict[str, OnHost | None] = field(default_factory=dict)  # by the folder that holds each .git
    bare: list[str] = field(default_factory=list)
    masked: dict[str, bytes] = field(default_factory=dict)
    altered: list[str] = field(
        default_factory=list
    )  # the credential files that are masked, or get placeholders
    notes: list[str] = field(default_factory=list)
    # By a file's identity, so that a sandbox cannot uncover one by renaming the folder above it.
    _earlier: dict[str, str] = field(default_factory=dict)
    _reasons: dict[str, str] = field(default_factory=dict)

    @classmethod
    async def of(
        cls,
        top: Path,
        target: str,
        settings: Settings,
        left_out: Collection[Path],
        progress: Progress,
        *,
        may_be_part: bool,
    ) -> Self:
        """`may_be_part`: if it lies below a repository's top, it gets its part of that."""
        survey = cls(top, target, settings)
        survey._earlier = read_record(_memory_of(settings, top), dict[str, str]) or {}
        with progress.meter(f"looking through {top}") as count:
            await trio.to_thread.run_sync(survey._walk, left_out, count)
        await survey._find_repositories(may_be_part)
        await survey._tell_of_hidden_history()
        return survey

    def path(self, name: str) -> Path:
        return self.top / name

    def place(self, name: str) -> str:
        return str(PurePosixPath(self.target, name))

    def withheld_from(self, folder: str) -> list[str]:
        """What the sandbox's git there must not take for a change."""
        names = (*self.hidden, *self.own, *self.altered)
        return [
            name.removeprefix(f"{folder}/") for name in names if not folder or name.startswith(f"{folder}/")
        ]

    def holders(self) -> set[Path]:
        """The folders whose repositories may bear on this one."""
        hidden = (self.path(name).parent for name in self.hidden if is_dot_git(name.rpartition("/")[2]))
        return {*self.top.parents, *map(self.path, self.repositories), *hidden}

    async def mask(self, redactor: Redactor, masker: masks.Masker) -> None:
        """Real values become placeholders too, even in a file that is revealed."""
        revealed = self._named(self.settings.reveal)
        for name in await trio.to_thread.run_sync(self._credential_files):
            if any(name == each or name.startswith(f"{each}/") or not each for each in revealed):
                continue
            try:
                with (path := self.path(name)).open("rb") as file:
                    content = file.read(masks.MOST_BYTES + 1)
            except OSError:
                content = b"\0"
            if (
                clean := redactor.source(path, content)
                if path in redactor.sources
                else redactor.content(content)
            ) is None:
                continue  # it stays out altogether
            masked, labels = masker.mask(
                str(path), clean, await staged_version(path, self.repositories.values())
            )
            self.altered += [name] * (masked != content)
            if labels:
                self.masked[name], self._reasons[trees.identity(self.listing[name])] = masked, _MASKED
                shown = ", ".join(labels[:_MOST_NAMED]) + f" and {len(labels) - _MOST_NAMED} more" * (
                    len(labels) > _MOST_NAMED
                )
                self.notes.append(
                    f"masked in {path}: {shown}. Broker a key with --secret NAME=HOST, or pass --reveal {name or path.name}"
                )
        self._remember(self._reasons)

    def _walk(self, left_out: Collection[Path], count: Callable[[int], None]) -> None:
        hide = GitIgnoreSpec.from_lines(self.settings.hide)
        own, revealed = self._named(self.settings.own), self._named(self.settings.reveal)
        closed = {os.path.relpath(path, self.top) for path in left_out}
        was_hidden = {
            identity for identity, pattern in self._earlier.items() if pattern in self.settings.hide
        }

        def choose(folder: str, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
            count(len(entries))
            start, children = f"{folder}/" * bool(folder), {entry.name for entry in entries}
            if is_dot_git(folder.rpartition("/")[2]):
                return []
            if folder and folder not in revealed and (why := self._why_own(folder, children)):
                self.own.append(folder)
                self.notes.append(
                    f"the sandbox has its own {self.path(folder)}, as yours is {why}. To share it, pass --reveal {folder}"
                )
                return []
            if is_git_folder(children):
                self.bare.append(folder)
            kept = (
                [each for each in entries if start + each.name not in closed and start + each.name not in own]
                if closed or own
                else entries
            )
            return (
                [entry for entry in kept if not is_hidden(start + entry.name, entry)]
                if self.settings.hide
                else kept
            )

        def is_hidden(name: str, entry: os.DirEntry[str]) -> bool:
            match = hide.check_file(name + "/" * entry.is_dir(follow_symlinks=False))
            if not (match.include or was_hidden):
                return False
            identity = trees.identity(trees.stamp(entry.stat(follow_symlinks=False)))
            if match.include or identity in was_hidden:
                self.hidden.append(name)
                self._reasons[identity] = (
                    self._earlier[identity] if match.index is None else self.settings.hide[match.index]
                )
            return bool(match.include or identity in was_hidden)

        self.listing = trees.listing(str(self.top), choose)
        for name in self.own:
            del self.listing[name]
        self.own += [
            name
            for name in own
            if name and not name.startswith(tuple(f"{each}/" for each in (*self.hidden, *self.own)))
        ]

    def _why_own(self, folder: str, children: set[str]) -> str | None:
        is_environment = "pyvenv.cfg" in children or "conda-meta" in children
        if not (
            is_environment
            or (folder.rpartition("/")[2] == "node_modules" and folder.count("node_modules") == 1)
        ):
            return None
        path = self.path(folder)
        if (
            "pyvenv.cfg" in children
            and self._earlier.get(trees.identity(trees.stamp((path / "pyvenv.cfg").lstat()))) == _MADE_INSIDE
        ):
            return None
        if is_environment:
            return "a virtual environment of this machine's"
        packages = " ".join(
            [*children, *(each.name for pattern in ("@*/*", ".pnpm/*") for each in path.glob(pattern))]
        )
        ours = "linux-" + {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
        has_others = any(
            f"{system}-{kind}" in packages
            for system in ("darwin", "win32", "linux")
            for kind in ("x64", "arm64")
        )
        return (
            "built for another platform"
            if sys.platform != "linux" or (has_others and ours not in packages)
            else None
        )

    def _named(self, paths: list[str]) -> set[str]:
        """Each is from the shared folder, or is a whole path on either side."""
        found = set()
        for path in map(PurePosixPath, map(os.path.normpath, paths)):
            starts = [start for start in (self.target, self.top) if path.is_relative_to(start)]
            if starts or not (path.is_absolute() or ".." in path.parts):
                found.add("/".join((path.relative_to(starts[0]) if starts else path).parts))
        return found | ({""} if self.top.is_file() and self.top.name in found else set())

    async def _find_repositories(self, may_be_part: bool) -> None:
        folders = [
            name.rpartition("/")[0]
            for name in self.listing
            if name.endswith((".git", ".GIT")) and is_dot_git(name.rpartition("/")[2])
        ]
        if len(folders) > MOST_REPOSITORIES:
            raise WorkspaceError(
                f"{self.top} holds over {MOST_REPOSITORIES} repositories: share fewer, or pass --hide .git"
            )
        for folder in folders:
            self.repositories[folder] = await OnHost.at(self.path(folder) / ".git", self.path(folder))
        stores = {path for host in self.repositories.values() if host for path in (host.git_dir, host.common)}
        for name in [
            name for name in self.bare if name and self.path(name) in stores
        ]:  # as in the `.bare` layout
            if name in self.listing:
                self.hidden.append(name)
                self.listing = {
                    each: stamp
                    for each, stamp in self.listing.items()
                    if not f"{each}/".startswith(f"{name}/")
                }
        self.bare = [name for name in self.bare if name in self.listing]
        is_hidden = GitIgnoreSpec.from_lines(self.settings.hide).match_file(".git/")
        if (
            may_be_part
            and not (self.repositories.get("") or is_hidden or "" in self.bare)
            and self.top.is_dir()
        ):
            self.repositories |= {"": part} if (part := await self._as_part_of_a_repository()) else {}

    async def _tell_of_hidden_history(self) -> None:
        if self.hidden and (host := self.repositories.get("")):
            paths = (f":(literal){self.path(name)}" for name in self.hidden[:_MOST_ASKED])
            if tracked := await host.attempt("ls-files", "-z", "--", *paths):
                name = tracked.partition("\0")[0]
                self.notes.append(
                    f"{name} is hidden, but git's history still holds it: to keep that out too, add --hide .git"
                )

    async def _as_part_of_a_repository(self) -> Subfolder | None:
        for top in (each for each in self.top.parents if os.path.lexists(each / ".git")):
            if top.stat().st_uid == self.top.stat().st_uid and (host := await OnHost.at(top / ".git", top)):
                below = str(self.top.relative_to(top))
                is_tracked = await host.attempt("cat-file", "-t", f"HEAD:{below}") == "tree"
                return Subfolder(host.git_dir, host.common, top, below) if is_tracked else None
        return None

    def _credential_files(self) -> list[str]:
        listing, known = self.listing, {identity for identity, why in self._earlier.items() if why == _MASKED}
        found = list(filter(masks.is_credential_file, listing)) + [""] * masks.is_credential_file(
            self.top.name
        )
        found += [f"{folder}/config".lstrip("/") for folder in self.bare]
        found += [name for name, stamp in listing.items() if trees.identity(stamp) in known] if known else []
        reals = (
            os.path.relpath(os.path.realpath(self.path(name)), self.top)
            if listing.get(name, "-")[0] == "l"
            else name
            for name in found
        )
        return [name for name in dict.fromkeys(reals) if listing.get(name, "-")[0] == "f"]

    def _remember(self, reasons: dict[str, str]) -> None:
        if reasons.items() - self._earlier.items():
            with suppress(DiskError):
                write_record(_memory_of(self.settings, self.top), self._earlier | reasons)


def note_made_inside(settings: Settings, top: Path, stamps: list[str]) -> None:
    """Of each new pyvenv.cfg. A virtual environment that a sandbox made is shared with the next."""
    made = dict.fromkeys(map(trees.identity, stamps), _MADE_INSIDE)
    with suppress(DiskError):
        if made:
            write_record(path := _memory_of(settings, top), (read_record(path, dict[str, str]) or {}) | made)


def _memory_of(settings: Settings, top: Path) -> Path:
    return settings.state_folder("folders") / names.digest(str(top))
