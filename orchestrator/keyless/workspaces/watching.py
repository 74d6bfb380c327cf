"""Looks over a mounted folder, while its sandbox runs and once it has ended. It blocks."""

import os
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from keyless.guest.program import trees
from keyless.workspaces.covers import Share
from keyless.workspaces.defusing import Defuser, is_dot_git, is_git_folder
from keyless.workspaces.hostfolder import opened, set_aside, status_in
from keyless.workspaces.masks import is_credential_file
from keyless.workspaces.search import CLOCK_TICK_NS

_HOLD = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


@dataclass
class Watcher:
    share: Share
    warn: Callable[[str], None]
    listing: dict[str, str] = field(default_factory=dict)
    moved: dict[str, str] = field(
        default_factory=dict
    )  # the new place of each covered repository that has one
    _folders: dict[str, str | None] = field(default_factory=lambda: {"": None})
    _holders: dict[str, int] = field(default_factory=dict)  # the folder of each secret, wherever it is moved
    _credential_files: list[str] = field(default_factory=list)
    _git_folders: list[str] = field(default_factory=list)
    _pointers: list[str] = field(default_factory=list)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """While the sandbox runs. An inode that is held open cannot be given to a file that the sandbox makes."""
        with ExitStack() as stack:
            for name in filter(None, self.share.covered):
                with suppress(OSError):
                    holder = stack.enter_context(opened(Path(self.share.source), posixpath.dirname(name)))
                    self._holders |= {name: holder} if name in self.share.secret else {}
                    stack.callback(os.close, os.open(posixpath.basename(name), _HOLD, dir_fd=holder))
            yield

    def uncovered(self) -> str | None:
        """Linux takes a cover away when the host replaces the file beneath it, as many editors do on saving."""
        for name, holder in self._holders.items():
            if (
                status := status_in(holder, posixpath.basename(name))
            ) and status.st_ino != self.share.covered[name]:
                return str(Path(self.share.source, name))
        return None

    def new_credential_files(self) -> list[Path]:
        """Since this was last asked."""
        names, self._credential_files = self._credential_files, []
        return [Path(self.share.source, name) for name in names]

    def sweep(self, git_dirs: Mapping[str, str], *, is_last: bool, is_thorough: bool) -> None:
        """`git_dirs` says where the host keeps the repository of each folder that is known to have one."""
        share, top = self.share, Path(self.share.source)
        if share.read_only or "" in share.covered or not top.exists():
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
        covered = {inode: name for name, inode in share.covered.items()}
        endings = set(map(posixpath.basename, share.covered))

        def choose(folder: str, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
            start, chosen = f"{folder}/" * bool(folder), []
            if is_git_folder({entry.name for entry in entries}):
                self._git_folders.append(folder)
            for entry in entries:
                was = entry.name in endings and covered.get(entry.stat(follow_symlinks=False).st_ino)
                if (entry.name[0] != "." and entry.name.isascii()) or not is_dot_git(entry.name):
                    chosen += [entry] * (not was)
                elif was and (entry.is_dir() or was == start + entry.name):
                    self.moved |= {posixpath.dirname(was): folder} if was != start + entry.name else {}
                else:
                    self._pointers += [start + entry.name] * (not entry.is_dir(follow_symlinks=False))
                    chosen.append(entry)
            return chosen

        before = self.listing
        while True:
            self._git_folders, self._pointers = [], []
            self.listing = trees.listing(share.source, choose)
            if not [name for name, stamp in self.listing.items() if stamp == "!" and _open_up(share, name)]:
                break
        fresh = (
            name for name, stamp in self.listing.items() if before.get(name) != stamp and stamp[0] == "f"
        )
        self._credential_files += [name for name in fresh if is_credential_file(name)]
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
