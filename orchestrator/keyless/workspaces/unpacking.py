"""Unpacks what a sandbox sends. It blocks, follows no link, and overwrites nothing of value."""

import errno
import hashlib
import io
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any

from keyless.errors import WorkspaceError
from keyless.sandbox.command import CHUNK_BYTES
from keyless_gateway.scrub.scrubber import Scrubber, StreamScrubber

ASIDE = ".from-sandbox"
MOST_ENTRIES = 2_000_000
_MOST_NOTES = 20
_GIT_SETTINGS = {"config", "config.worktree", "commondir"}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass
class Unpacker:
    folder: Path
    most_bytes: int
    redactor: Scrubber = field(default_factory=Scrubber)
    closed: Collection[Path] = ()  # nothing is written at or under these
    sources: Collection[Path] = ()  # secrets' files
    sent: Mapping[Path, str] = field(default_factory=dict)
    started_ns: int | None = None  # a file changed on the host after this is someone's newer work
    before_writing: Callable[[Path], None] = lambda path: None  # called with each top-level entry
    notes: list[str] = field(default_factory=list)
    _tops: set[str] = field(default_factory=set)

    def unpack(self, chunks: Iterator[bytes], name: str | None) -> None:
        """The archive's top entry gets this name. With none, its content goes straight into the folder."""

        def place(text: str) -> tuple[str, ...]:
            return (*filter(None, [name]), *text.strip("/").split("/")[1:])

        try:
            with tarfile.open(fileobj=io.BufferedReader(_Chunks(chunks)), mode="r|") as archive:
                for number, entry in enumerate(iter(archive.next, None)):
                    archive.members.clear()  # type: ignore[attr-defined]
                    self._spend(entry.size, number)
                    if parts := place(entry.name):
                        self._unpack_entry(archive, entry, parts, place(entry.linkname))
        except tarfile.TarError as error:
            raise WorkspaceError(f"the copy from the sandbox broke off: {error}") from None

    def _unpack_entry(
        self, archive: tarfile.TarFile, entry: tarfile.TarInfo, parts: tuple[str, ...], twin: tuple[str, ...]
    ) -> None:
        path = self.folder.joinpath(*parts)
        if {"", ".", ".."} & {*parts, *(twin if entry.islnk() else ())} or any(
            path.is_relative_to(closed) for closed in self.closed
        ):
            return self._note(f"left out {path}: a sandbox may not write there")
        if parts[0] not in self._tops:
            self._tops.add(parts[0])
            self.before_writing(self.folder / parts[0])
        try:
            with self._open_folder(parts if entry.isdir() else parts[:-1]) as folder:
                if entry.issym():
                    self._link(folder, parts, entry.linkname)
                elif entry.islnk():
                    with self._open_folder(twin[:-1]) as other, _open(other, twin[-1], "rb") as content:
                        self._spend(os.fstat(content.fileno()).st_size)
                        self._file(folder, parts, content, entry)
                elif entry.isfile() and (packed := archive.extractfile(entry)):
                    self._file(folder, parts, packed, entry)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None):
                raise WorkspaceError(f"cannot write {path}: {error.strerror or error}") from None
            self._note(f"left out {path}: {error.strerror}")

    def _file(self, folder: int, parts: tuple[str, ...], content: IO[bytes], entry: tarfile.TarInfo) -> None:
        path, name, temporary = self.folder.joinpath(*parts), parts[-1], f".keyless-{os.urandom(8).hex()}"
        try:
            with _open(folder, temporary, "x+b", 0o666 | entry.mode & 0o111) as file:
                shutil.copyfileobj(content, file)
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
                mode = os.fstat(file.fileno()).st_mode
                if status := _status(folder, name):
                    if stat.S_ISREG(status.st_mode):
                        kept = status.st_mode & 0o666
                        mode = kept | (kept >> 2 & 0o111 if entry.mode & 0o100 else 0)
                        with suppress(PermissionError):
                            os.fchown(file.fileno(), status.st_uid, status.st_gid)
                else:
                    mode &= entry.mode | 0o600
                os.fchmod(file.fileno(), mode & 0o777)
            same_mode = not status or (status.st_mode ^ mode) & 0o100 == 0
            on_host, holds_value = self._examine(folder, name, status)
            if digest in (on_host, self.sent.get(path)) and same_mode:
                return
            if why := self._why_aside(parts, status, holds_value):
                name += ASIDE
                if not parts[-1].endswith(".sample"):
                    self._note(f"{path} {why}, so the sandbox's version is {name}")
            os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=folder)

    def _link(self, folder: int, parts: tuple[str, ...], target: str) -> None:
        path, name, status = self.folder.joinpath(*parts), parts[-1], _status(folder, parts[-1])
        if status and stat.S_ISLNK(status.st_mode) and os.readlink(name, dir_fd=folder) == target:
            return None
        # With `..` only at the start, no chain of such links leads out either.
        steps = PurePosixPath(target).parts
        climbs = len(list(takewhile("..".__eq__, steps)))
        if target.startswith("/") or climbs >= len(parts) or ".." in steps[climbs:]:
            return self._note(f"left out {path}: it is a link to {target}, outside the copy")
        if why := self._why_aside(parts, status, self._examine(folder, name, status)[1]):
            return self._note(f"left out a link at {path}, which {why}")
        if status:
            os.unlink(name, dir_fd=folder)
        os.symlink(target, name, dir_fd=folder)

    def _why_aside(
        self, parts: tuple[str, ...], status: os.stat_result | None, holds_value: bool
    ) -> str | None:
        path = self.folder.joinpath(*parts)
        folded = [part.lower() for part in path.parts]
        if holds_value or path in self.sources:
            return "holds a real value"
        if ".git" in folded and _steers_git(folded[folded.index(".git") + 1 :]):
            return "tells git what to run"
        if status and stat.S_ISDIR(status.st_mode):
            return "is a folder"
        if status and self.started_ns and status.st_ctime_ns > self.started_ns:
            return "changed on the host meanwhile"
        return None

    def _examine(self, folder: int, name: str, status: os.stat_result | None) -> tuple[str | None, bool]:
        """A host file's digest, and whether it holds a real value."""
        if not status or not stat.S_ISREG(status.st_mode):
            return None, False
        digest, scrubber = hashlib.sha256(), StreamScrubber(self.redactor, keep_length=True)
        with _open(folder, name, "rb") as file:
            for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
                digest.update(chunk)
                scrubber.feed(chunk)
        scrubber.feed(b"", ends_message=True)
        return digest.hexdigest(), scrubber.count > 0

    @contextmanager
    def _open_folder(self, parts: tuple[str, ...]) -> Iterator[int]:
        folder = os.open(self.folder, _FOLDER)
        try:
            for part in parts:
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=folder)
                parent, folder = folder, os.open(part, _FOLDER, dir_fd=folder)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def _spend(self, count: int, entries: int = 0) -> None:
        self.most_bytes -= count
        if self.most_bytes < 0 or entries > MOST_ENTRIES:
            raise WorkspaceError(f"the copy is over the disk budget or {MOST_ENTRIES} files: raise --disk")

    def _note(self, text: str) -> None:
        if len(self.notes) <= _MOST_NOTES:
            self.notes.append(text if len(self.notes) < _MOST_NOTES else "and more files like these")


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(data), len(buffer))
        buffer[:count], self._rest = data[:count], data[count:]
        return count


def _steers_git(in_git: list[str]) -> bool:
    if in_git[:1] in (["refs"], ["logs"]):  # a branch may have any name
        return False
    return in_git in ([], ["modules"]) or "hooks" in in_git or in_git[-1] in _GIT_SETTINGS


def _open(folder: int, name: str, mode: str, permissions: int = 0o666) -> IO[bytes]:
    def opener(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, permissions, dir_fd=folder)

    return open(name, mode, opener=opener)


def _status(folder: int, name: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    return None
