"""Unpacks what a sandbox sends. It follows no link, and overwrites nothing of value."""

import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, takewhile
from pathlib import Path, PurePosixPath
from typing import IO

from keyless.guest.client import Guest
from keyless.guest.entries import read_entries
from keyless.guest.program import trees
from keyless.guest.program.trees import Entry
from keyless.host.text import counted
from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import FileError, WorkspaceError
from keyless.workspaces.hostfolder import (
    OPEN_FOLDER,
    digest_of,
    fingerprint_in,
    open_in,
    stamp,
    status_in,
)
from keyless.workspaces.manifest import FOLDER, Baseline, Parts, file_print, is_file, link_print
from keyless_gateway import Redactor

ASIDE = ".from-sandbox"
MOST_ENTRIES = 2_000_000
_MOST_NOTES = 20
_IN_MEMORY_BYTES = 8 * 1024**2
_STEM_BYTES = 230  # with the ending of a file that is set aside, what most file systems take
_GIT_SETTINGS = {"config", "config.worktree", "commondir"}


@dataclass
class Unpacker:
    folder: Path
    most_bytes: int  # that it may add to the folder
    closed: Collection[Path] = ()  # nothing is written at or under these
    baseline: Baseline = field(default_factory=Baseline)
    with_values: Collection[Path] = ()  # the host's files that are known to hold a real value
    redactor: Redactor | None = None  # finds any others
    before_writing: Callable[[Path], None] = lambda path: None  # called with each top-level entry
    _notes: list[str] = field(default_factory=list)
    _more_notes: int = 0
    _failures: int = 0
    _first_failure: str = ""
    _tops: set[str] = field(default_factory=set)
    _moved: set[Parts] = field(default_factory=set)  # folders that were set aside

    @property
    def notes(self) -> list[str]:
        more = f"and {self._more_notes} more like these: look for names with {ASIDE}"
        return self._notes + [more] * bool(self._more_notes)

    async def fetch(self, guest: Guest, place: str, name: str | None) -> None:
        """Copies what is at that place in a sandbox. Raises WorkspaceError, unless all of it has been kept."""
        await guest.get_tree(place, partial(self.unpack, start=tuple(filter(None, [name]))))
        if self._failures:
            others = f", nor {counted(self._failures - 1, 'other file')}" * (self._failures > 1)
            raise WorkspaceError(self._first_failure + others)

    def unpack(self, chunks: Iterator[bytes], start: Parts) -> None:
        """The tree's top entry gets this place. With none, its content goes straight into the folder. It blocks."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WorkspaceError(f"cannot create {self.folder}: {error.strerror}") from None
        for number, (entry, content) in enumerate(read_entries(chunks)):
            self._check_room(entry.size, number)
            if parts := (*start, *(entry.name.split("/") if entry.name else ())):
                self._unpack_entry(entry, content, parts)
            elif entry.kind != trees.FOLDER:
                self._fail(f"cannot read the folder that goes to {self.folder}")

    def _unpack_entry(self, entry: Entry, content: IO[bytes], parts: Parts) -> None:
        path = self.folder.joinpath(*parts)
        if {"", ".", ".."} & {*parts} or any(path.is_relative_to(closed) for closed in self.closed):
            return self._note(f"left out {path}: a sandbox may not write there")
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
            return self._note(f"left out {path}: it is a link to {target}, outside the copy")
        with self._open_folder(parts[:-1]) as folder, _temporary(folder) as temporary:
            os.symlink(target, temporary, dir_fd=folder)
            self._put(folder, parts, temporary, link_print(target))

    def _is_settled(self, parts: Parts, in_sandbox: str) -> bool:
        """Whether the sandbox has nothing new for the host there."""
        if self.baseline.is_unchanged(parts, in_sandbox):
            return True
        with suppress(FileNotFoundError), self._open_folder(parts[:-1], create=False) as folder:
            if fingerprint_in(folder, parts[-1]) == in_sandbox:
                self.baseline.record(parts, in_sandbox)
                return True
        return False

    def _put(self, folder: int, parts: Parts, temporary: str, in_sandbox: str) -> bool:
        """Gives the temporary file its name, or one beside that. False if it is not needed."""
        name, seen = parts[-1], stamp(status_in(folder, parts[-1]))
        if self.baseline.is_unchanged(parts, in_sandbox):
            return False
        if is_new := (on_host := fingerprint_in(folder, name)) != in_sandbox:
            why = self._why_aside(folder, parts, on_host)
            if why := why or ("changed on the host" if stamp(status_in(folder, name)) != seen else None):
                name = next(
                    each for each in _asides(name) if fingerprint_in(folder, each) in (None, in_sandbox)
                )
                if not parts[-1].endswith(".sample"):
                    self._note(f"{self.folder.joinpath(*parts)} {why}, so the sandbox's version is {name}")
            self._announce(parts[0] if parts[1:] else name)
            os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        self.baseline.record(parts, in_sandbox)
        return is_new

    def _why_aside(self, folder: int, parts: Parts, on_host: str | None) -> str | None:
        path = self.folder.joinpath(*parts)
        folded = [part.lower() for part in path.parts]
        if path in self.with_values or (is_file(on_host) and self._holds_a_value(folder, parts[-1])):
            return "holds a real value"
        if ".git" in folded and _steers_git(folded[folded.index(".git") + 1 :]):
            return "tells git what to run"
        if on_host == FOLDER:
            return "is a folder"
        if on_host is None and self._would_hide_a_packed_ref(parts):
            return "is a ref that the host has packed"
        return self.baseline.objection(parts, on_host)

    def _holds_a_value(self, folder: int, name: str) -> bool:
        if not (self.redactor and self.redactor.has_values):
            return False
        with open_in(folder, name, "rb") as file:
            return bool(self.redactor.secrets_in(iter(partial(file.read, CHUNK_BYTES), b"")))

    def _would_hide_a_packed_ref(self, parts: Parts) -> bool:
        """A ref's own file wins over packed-refs, so one that is new to the host can roll its branch back."""
        if not (self.baseline.merges and ".git" in parts and "refs" in parts[(top := parts.index(".git")) :]):
            return False
        refs = parts.index("refs", top)
        with suppress(FileNotFoundError), self._open_folder(parts[:refs], create=False) as folder:
            if fingerprint_in(folder, "packed-refs") != self.baseline.get((*parts[:refs], "packed-refs")):
                with open_in(folder, "packed-refs", "rb") as packed:
                    return os.fsencode(f" {'/'.join(parts[refs:])}\n") in packed.read()
        return False

    @contextmanager
    def _open_folder(self, parts: Parts, *, create: bool = True) -> Iterator[int]:
        """Where the host has something else in a folder's place, the folder goes beside it."""
        folder = os.open(self.folder, OPEN_FOLDER)
        try:
            for depth, part in enumerate(parts, 1):
                for name in chain([part], _asides(part)):
                    if not (status := status_in(folder, name)) or stat.S_ISDIR(status.st_mode):
                        break
                if create and depth == 1:
                    self._announce(name)
                if create and not status:
                    os.mkdir(name, dir_fd=folder)
                if create and name != part and parts[:depth] not in self._moved:
                    self._moved.add(parts[:depth])
                    path = self.folder.joinpath(*parts[:depth])
                    self._note(f"{path} is not a folder, so the sandbox's folder is {name}")
                parent, folder = folder, os.open(name, OPEN_FOLDER, dir_fd=folder)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def _announce(self, top: str) -> None:
        if top not in self._tops:
            self.before_writing(self.folder / top)
            self._tops.add(top)

    def _check_room(self, size: int, entries: int = 0) -> None:
        if size > self.most_bytes or entries > MOST_ENTRIES:
            raise WorkspaceError(f"the copy is over the disk budget or {MOST_ENTRIES} files: raise --disk")

    def _note(self, text: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes.append(text)
        else:
            self._more_notes += 1


def _asides(name: str) -> Iterator[str]:
    stem = name if len(os.fsencode(name)) <= _STEM_BYTES else name[: _STEM_BYTES // 4]
    return (f"{stem}{ASIDE}" + f".{number}" * (number > 1) for number in count(1))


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


def _steers_git(in_git: list[str]) -> bool:
    if in_git[:1] in (["refs"], ["logs"]):  # a branch may have any name
        return False
    return in_git in ([], ["modules"]) or "hooks" in in_git or in_git[-1] in _GIT_SETTINGS
