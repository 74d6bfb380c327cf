"""Looks over a mounted folder, while its sandbox runs and once it has ended. It blocks."""

import os
import posixpath
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from keyless.guest.program import trees
from keyless.workspaces.covers import Share
from keyless.workspaces.defusing import Defuser, is_dot_git, is_git_folder
from keyless.workspaces.hostfolder import opened, set_aside, status_in
from keyless.workspaces.search import CLOCK_TICK_NS


@dataclass
class Watcher:
    share: Share
    warn: Callable[[str], None]
    listing: dict[str, str] = field(default_factory=dict)
    moved: dict[str, str] = field(
        default_factory=dict
    )  # the new place of each covered repository that has one
    _folders: dict[str, str | None] = field(default_factory=lambda: {"": None})
    _git_folders: list[str] = field(default_factory=list)
    _pointers: list[str] = field(default_factory=list)

    def uncovered(self) -> str | None:
        """Linux takes a cover away when the host replaces the file beneath it, as many editors do on saving."""
        for name, inode in self.share.secret.items():
            with suppress(OSError):
                if name and (path := Path(self.share.source, name)).lstat().st_ino != inode:
                    return str(path)
        return None

    def sweep(self, git_dirs: Mapping[str, str], *, is_last: bool, is_thorough: bool) -> None:
        """`git_dirs` says where the host keeps the repository of each folder that is known to have one."""
        share, top = self.share, Path(self.share.source)
        if share.read_only or "" in share.skipped or not top.exists():
            return
        if is_thorough or any(_stamp_of(f"{top}/{name}") != stamp for name, stamp in self._folders.items()):
            self._look()
        defuser = Defuser(top, share.trusted, self.warn)
        for name in self._git_folders:
            defuser.check_folder(name, is_last=is_last)
        self.check_pointers(git_dirs, is_last=False)
        for name, holder in share.guarded.items():
            self._check_guard(top, name, holder)

    def check_pointers(self, git_dirs: Mapping[str, str], *, is_last: bool) -> None:
        """Last of all, those that lead nowhere go too, as they would make git fail."""
        top = Path(self.share.source)
        for name in self._pointers:
            known = git_dirs.get(str((top / name).parent))
            Defuser(top, {}, self.warn).check_pointer(
                name, is_last=is_last, git_dir=Path(known) if known else None
            )

    def _look(self) -> None:
        share, since = self.share, time.time_ns() - CLOCK_TICK_NS
        skipped, covered = {*share.skipped}, {inode: name for name, inode in share.repositories.items()}

        def choose(folder: str, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
            start, chosen = f"{folder}/" * bool(folder), []
            if is_git_folder({entry.name for entry in entries}):
                self._git_folders.append(folder)
            for entry in entries:
                if (entry.name[0] != "." and entry.name.isascii()) or not is_dot_git(entry.name):
                    chosen += [entry] * (start + entry.name not in skipped)
                elif (was := covered.get(entry.stat(follow_symlinks=False).st_ino)) and (
                    entry.is_dir() or was == start + entry.name
                ):
                    self.moved |= {posixpath.dirname(was): folder} if was != start + entry.name else {}
                else:
                    self._pointers += [start + entry.name] * (not entry.is_dir(follow_symlinks=False))
                    chosen.append(entry)
            return chosen

        while True:
            self._git_folders, self._pointers = [], []
            self.listing = trees.listing(share.source, choose)
            if not [name for name, stamp in self.listing.items() if stamp == "!" and _open_up(share, name)]:
                break
        folders = ((name, stamp) for name, stamp in self.listing.items() if stamp[0] == "d")
        self._folders = {name: stamp if trees.changed_at(stamp) < since else None for name, stamp in folders}

    def _check_guard(self, top: Path, name: str, holder: int) -> None:
        """The sandbox could have renamed a folder above it, and put another in its place."""
        parts = name.split("/")
        with suppress(OSError):
            for depth in range(len(parts) - 1):
                with opened(top, "/".join(parts[:depth])) as folder:
                    if (top.joinpath(*parts[: depth + 1])).is_symlink():
                        return self.warn(
                            f"{top / name} is what git runs, so the link on the way is now {set_aside(folder, parts[depth])}"
                        )
            with opened(top, posixpath.dirname(name)) as folder:
                if os.fstat(folder).st_ino != holder and status_in(folder, parts[-1]):
                    self.warn(
                        f"{top / name} is what git runs, so the sandbox's is now {set_aside(folder, parts[-1])}"
                    )


def _stamp_of(path: str) -> str:
    try:
        return trees.stamp(os.lstat(path))
    except OSError:
        return ""


def _open_up(share: Share, name: str) -> bool:
    """Git can enter a folder that we cannot list."""
    parent, _, child = name.rpartition("/")
    with suppress(OSError, NotImplementedError), opened(Path(share.source), parent) as folder:
        if (
            (status := status_in(folder, child or "."))
            and status.st_mode & 0o500 != 0o500
            and status.st_ctime_ns > share.since
        ):
            os.chmod(child or ".", status.st_mode | 0o500, dir_fd=folder, follow_symlinks=False)
            return True
    return False
