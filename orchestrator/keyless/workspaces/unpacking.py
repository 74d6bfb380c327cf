"""Unpacks what a sandbox sends. It follows no link, and overwrites nothing of value."""

import errno
import io
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, takewhile
from pathlib import Path, PurePosixPath
from typing import IO

from keyless.guest.client import MOST_ENTRIES, Guest
from keyless.guest.entries import read_entries
from keyless.guest.program import trees
from keyless.guest.program.trees import Entry
from keyless.host.text import counted
from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import FileError, WorkspaceError
from keyless.workspaces import private
from keyless.workspaces.defusing import Defuser, folded, is_dot_git
from keyless.workspaces.hostfolder import (
    OPEN_FOLDER,
    asides,
    digest_of,
    fingerprint_in,
    open_in,
    opened,
    stamp,
    status_in,
)
from keyless.workspaces.manifest import FOLDER, Baseline, Parts, file_print, is_file, link_print
from keyless.workspaces.masks import STAND_IN
from keyless_gateway import Redactor

_IN_MEMORY_BYTES = 8 * 1024**2


@dataclass
class Unpacker:
    folder: Path
    most_bytes: int  # that it may add to the folder
    closed: Collection[Path] = ()  # nothing is written at or under these
    baseline: Baseline = field(default_factory=Baseline)
    with_values: Collection[str] = ()  # the host's files that went in with placeholders or stand-ins
    redactor: Redactor | None = None  # finds any others that hold a real value
    before_writing: Callable[[Path], None] = lambda path: None  # called with each top-level entry
    keeps_in: Path | None = None  # the folder for what is overwritten or deleted
    takes_git: bool = True  # if not, repositories come by another way
    guarded: set[Path] = field(default_factory=set)  # what git runs
    count: Callable[[], None] = lambda: None
    notes: list[str] = field(default_factory=list)
    _start: Parts = ()
    _failures: int = 0
    _first_failure: str = ""
    _tops: set[str] = field(default_factory=set)
    _moved: set[Parts] = field(default_factory=set)  # folders that were set aside
    _before: dict[Parts, str | None] = field(
        default_factory=dict
    )  # how git was steered in each written folder

    async def fetch(self, guest: Guest, place: str, name: str | None) -> None:
        """Copies all that is at that place in a sandbox."""
        await self.take(guest, place, list(await guest.list_tree(place)), tuple(filter(None, [name])))

    async def take(self, guest: Guest, place: str, names: Sequence[str], start: Parts = ()) -> None:
        """Raises WorkspaceError, unless all of them have been kept."""
        await guest.get_files(place, names, partial(self.unpack, start=start))
        if self._failures:
            others = f", nor {counted(self._failures - 1, 'other file')}" * (self._failures > 1)
            raise WorkspaceError(self._first_failure + others)

    def unpack(self, chunks: Iterator[bytes], start: Parts) -> None:
        """The tree's top entry gets this place. With none, its content goes straight into the folder. It blocks."""
        self._start = start
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WorkspaceError(f"cannot create {self.folder}: {error.strerror}") from None
        try:
            for number, (entry, content) in enumerate(read_entries(chunks)):
                self.count()
                self._check_room(entry.size, number)
                if parts := (*start, *(entry.name.split("/") if entry.name else ())):
                    self._unpack_entry(entry, content, parts)
                elif entry.kind != trees.FOLDER:
                    self._fail(f"cannot read the folder that goes to {self.folder}")
        finally:
            trusted = {"/".join(parts): digest for parts, digest in self._before.items() if digest}
            for parts in list(self._before):
                Defuser(self.folder, trusted, self.notes.append).check_folder("/".join(parts), is_last=True)

    def delete(self, names: Collection[str]) -> None:
        """Those that the sandbox has deleted, where the host's are as they went in. It blocks."""
        for name in sorted(names, reverse=True):
            self.count()
            parts, path = tuple(name.split("/")), self.folder / name
            agreed = self.baseline.get(parts)
            try:
                with opened(self.folder, posixpath.dirname(name)) as folder:
                    if (on_host := fingerprint_in(folder, parts[-1])) == agreed == FOLDER:
                        with suppress(OSError):  # it holds what the sandbox never had
                            os.rmdir(parts[-1], dir_fd=folder)
                    elif on_host and (
                        why := self._why_kept(parts, on_host) or "changed on the host" * (on_host != agreed)
                    ):
                        self.notes.append(f"{path} was deleted in the sandbox, but {why}, so it stays")
                    elif on_host:
                        self._announce(parts[0])
                        self._keep(folder, parts)
                        os.unlink(parts[-1], dir_fd=folder)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    self.notes.append(
                        f"{path} was deleted in the sandbox, but cannot be here: {error.strerror}"
                    )
            self.baseline.prints.pop(name, None)

    def _unpack_entry(self, entry: Entry, content: IO[bytes], parts: Parts) -> None:
        path = self.folder.joinpath(*parts)
        is_in_git = not self.takes_git and any(map(is_dot_git, parts))
        if is_in_git or {"", ".", ".."} & {*parts} or _is_under(path, self.closed):
            return self.notes.append(f"left out {path}: a sandbox may not write there")
        try:
            if entry.kind == trees.FILE:
                self._file(parts, content, entry.size, entry.mode)
            elif entry.kind == trees.LINK:
                self._link(parts, os.fsdecode(content.read()))
            elif entry.kind != trees.FOLDER:
                self._fail(
                    f"cannot read the sandbox's version of {path}: {content.read().decode(errors='replace')}"
                )
            elif not self.baseline.is_unchanged(parts, FOLDER):
                with self._open_folder(parts):
                    self.baseline.record(parts, FOLDER)
        except FileError:  # the guest's, and not the folder's
            raise
        except OSError as error:
            problem = f"cannot write {path}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise WorkspaceError(problem) from None
            self._fail(problem)

    def _fail(self, problem: str) -> None:
        self._failures, self._first_failure = self._failures + 1, self._first_failure or problem

    def _file(self, parts: Parts, content: IO[bytes], size: int, mode: int) -> None:
        if size <= _IN_MEMORY_BYTES:  # so that one that has not changed needs no room
            content = io.BytesIO(content.read())
            if self._is_settled(parts, file_print(digest_of(content), mode)):
                return
        with self._open_folder(parts[:-1]) as folder, _temporary(folder) as temporary:
            with open_in(folder, temporary, "x+b", 0o666 | mode & 0o111) as file:
                shutil.copyfileobj(content, file, CHUNK_BYTES)
                file.seek(0)
                in_sandbox = file_print(digest_of(file), mode)
                _take_permissions(file, mode, status_in(folder, parts[-1]))
            if self._put(folder, parts, temporary, in_sandbox):
                self.most_bytes -= size

    def _link(self, parts: Parts, target: str) -> None:
        if self._is_settled(parts, link_print(target)):
            return None
        # With `..` only at the start, no chain of such links leads out either.
        steps = PurePosixPath(target).parts
        climbs = len(list(takewhile("..".__eq__, steps)))
        if target.startswith("/") or "\0" in target or climbs >= len(parts) or ".." in steps[climbs:]:
            path = self.folder.joinpath(*parts)
            return self.notes.append(f"left out {path}: it is a link to {target}, outside the copy")
        with self._open_folder(parts[:-1]) as folder, _temporary(folder) as temporary:
            os.symlink(target, temporary, dir_fd=folder)
            self._put(folder, parts, temporary, link_print(target))

    def _is_settled(self, parts: Parts, in_sandbox: str) -> bool:
        """Whether the sandbox has nothing new for the host there."""
        if self.baseline.is_unchanged(parts, in_sandbox):
            return True
        with suppress(FileNotFoundError), self._open_folder(parts[:-1], create=False) as folder:
            if (on_host := fingerprint_in(folder, parts[-1])) == in_sandbox:
                self.baseline.record(parts, in_sandbox)
            # Only a file that was asked for by name is worth having in its older version too.
            return (
                bool(on_host)
                and self.baseline.get(parts) == in_sandbox
                and (on_host == in_sandbox or parts != self._start)
            )
        return False

    def _put(self, folder: int, parts: Parts, temporary: str, in_sandbox: str) -> bool:
        """Gives the temporary file its name, or one beside that. False if it is not needed."""
        name, seen = parts[-1], stamp(status_in(folder, parts[-1]))
        if self.baseline.is_unchanged(parts, in_sandbox):
            return False
        if is_new := (on_host := fingerprint_in(folder, name)) != in_sandbox:
            why = self._why_aside(folder, parts, temporary, on_host)
            if why := why or ("changed on the host" if stamp(status_in(folder, name)) != seen else None):
                name = next(
                    each for each in asides(name) if fingerprint_in(folder, each) in (None, in_sandbox)
                )
                self.notes.append(f"{self.folder.joinpath(*parts)} {why}, so the sandbox's version is {name}")
            elif on_host:
                self._keep(folder, parts)
            self._announce(parts[0] if parts[1:] else name)
            os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        self.baseline.record(parts, in_sandbox)
        return is_new

    def _why_aside(self, folder: int, parts: Parts, temporary: str, on_host: str | None) -> str | None:
        if why := self._why_kept(parts, on_host):
            return why
        if is_dot_git(parts[-1]) or (
            not on_host and any(each.is_relative_to(self.folder.joinpath(*parts)) for each in self.guarded)
        ):
            return "tells git what to run"
        if on_host == FOLDER:
            return "is a folder"
        if (
            is_file(on_host)
            and _holds_a_stand_in(folder, temporary)
            and not _holds_a_stand_in(folder, parts[-1])
        ):
            return "holds a real value"
        return self.baseline.objection(parts, on_host)

    def _why_kept(self, parts: Parts, on_host: str | None) -> str | None:
        path = self.folder.joinpath(*parts)
        if str(path) in self.with_values or (
            self.redactor and is_file(on_host) and private.values_in(path, self.redactor)
        ):
            return "holds a real value"
        return "tells git what to run" if _is_under(path, self.guarded) else None

    def _keep(self, folder: int, parts: Parts) -> None:
        """If there is room."""
        if not self.keeps_in:
            return
        with suppress(OSError):
            (holder := self.keeps_in.joinpath(*parts[:-1])).mkdir(parents=True, exist_ok=True)
            names = chain([parts[-1]], (f"{parts[-1]}.{number}" for number in count(2)))
            kept = next(holder / name for name in names if not os.path.lexists(holder / name))
            try:
                os.link(parts[-1], kept, src_dir_fd=folder, follow_symlinks=False)
            except OSError:
                with open_in(folder, parts[-1], "rb") as file, kept.open("xb") as copy:
                    shutil.copyfileobj(file, copy, CHUNK_BYTES)

    @contextmanager
    def _open_folder(self, parts: Parts, *, create: bool = True) -> Iterator[int]:
        """Where the host has something else in a folder's place, the folder goes beside it."""
        folder = os.open(self.folder, OPEN_FOLDER)
        try:
            real: Parts = ()
            for depth, part in enumerate(parts, 1):
                self._watch(real, create)
                for name in chain([part], asides(part)):
                    if not (status := status_in(folder, name)) or stat.S_ISDIR(status.st_mode):
                        break
                if create and depth == 1:
                    self._announce(name)
                if create and not status:
                    os.mkdir(name, dir_fd=folder)
                if create and name != part and parts[:depth] not in self._moved:
                    self._moved.add(parts[:depth])
                    path = self.folder.joinpath(*parts[:depth])
                    self.notes.append(f"{path} is not a folder, so the sandbox's folder is {name}")
                parent, folder = folder, os.open(name, OPEN_FOLDER, dir_fd=folder)
                os.close(parent)
                real += (name,)
            self._watch(real, create)
            yield folder
        finally:
            os.close(folder)

    def _watch(self, parts: Parts, is_written: bool) -> None:
        if is_written and parts not in self._before:
            self._before[parts] = Defuser(self.folder, {}, print).digest("/".join(parts))

    def _announce(self, top: str) -> None:
        if top not in self._tops:
            self.before_writing(self.folder / top)
            self._tops.add(top)

    def _check_room(self, size: int, entries: int = 0) -> None:
        if size > self.most_bytes or entries > MOST_ENTRIES:
            raise WorkspaceError(f"the copy is over the disk budget or {MOST_ENTRIES} files: raise --disk")


def _is_under(path: Path, folders: Collection[Path]) -> bool:
    """Also where the file system ignores case."""
    return bool(folders) and folded(f"{path}/").startswith(tuple(folded(f"{each}/") for each in folders))


def _holds_a_stand_in(folder: int, name: str) -> bool:
    with suppress(OSError), open_in(folder, name, "rb") as file:
        return STAND_IN.encode() in file.read(_IN_MEMORY_BYTES)
    return False


@contextmanager
def _temporary(folder: int) -> Iterator[str]:
    try:
        yield (name := f".keyless-{os.urandom(8).hex()}")
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


def _take_permissions(file: IO[bytes], in_sandbox: int, replaced: os.stat_result | None) -> None:
    """Those of the file that it replaces, but for being a program. A new one is as private as it was inside."""
    mode = os.fstat(file.fileno()).st_mode & (in_sandbox | 0o600)
    if replaced and stat.S_ISREG(replaced.st_mode):
        kept = replaced.st_mode & 0o666
        mode = kept | (kept >> 2 & 0o111 if in_sandbox & 0o100 else 0)
        with suppress(PermissionError):
            os.fchown(file.fileno(), replaced.st_uid, replaced.st_gid)
    os.fchmod(file.fileno(), mode & 0o777)
