"""Packs the host's files for a sandbox, with placeholders in place of real values. It blocks."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from keyless.errors import WorkspaceError
from keyless.sandbox.command import CHUNK_BYTES
from keyless.sandbox.furnishing import User
from keyless.workspaces.manifest import FOLDER, Parts, file_print, link_print
from keyless_gateway import Redactor

_WHOLE_FILE_BYTES = 8 * 1024**2


@dataclass
class Packer:
    redactor: Redactor
    user: User
    left_out: Collection[Path] = ()
    mode: Callable[[int, Path], int] = lambda mode, path: mode & 0o777
    sent: dict[Parts, str] = field(default_factory=dict)  # the fingerprint of what the sandbox got
    redacted: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    total: int = 0

    def pack(self, top: Path, name: str) -> Iterator[bytes]:
        """A tar archive of a file or folder. With no name, it holds only the folder's content."""
        pending = [(top, PurePosixPath(name))]
        while pending:
            path, place = pending.pop()
            try:
                status = path.lstat()
                if path in self.left_out:
                    continue
                if stat.S_ISDIR(status.st_mode):
                    pending += [(child, place / child.name) for child in sorted(path.iterdir(), reverse=True)]
                if place.name:
                    yield from self._entry(path, place, status)
            except OSError as error:
                raise WorkspaceError(f"cannot copy {path}: {error.strerror}") from None
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _entry(self, path: Path, place: PurePosixPath, status: os.stat_result) -> Iterator[bytes]:
        entry = tarfile.TarInfo(self._redacted(place))
        entry.mode, entry.mtime = self.mode(status.st_mode, path), int(status.st_mtime)
        entry.uid, entry.gid = self.user.uid, self.user.gid
        if stat.S_ISDIR(status.st_mode):
            entry.type, self.sent[_parts(entry)] = tarfile.DIRTYPE, FOLDER
            yield entry.tobuf()
        elif stat.S_ISLNK(status.st_mode):
            entry.type, entry.linkname = tarfile.SYMTYPE, self._redacted(path.readlink())
            self.sent[_parts(entry)] = link_print(entry.linkname)
            yield entry.tobuf()
        elif stat.S_ISREG(status.st_mode):
            yield from self._file(path, entry, status.st_size)

    def _file(self, path: Path, entry: tarfile.TarInfo, size: int) -> Iterator[bytes]:
        digest, written, redactor = hashlib.sha256(), 0, self.redactor
        # A sandbox that shares the folder could have put a link here since we looked.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW)) as file:
            if size <= _WHOLE_FILE_BYTES or path in redactor.sources:
                content = file.read(size)
                clean = (
                    redactor.source(path, content) if path in redactor.sources else redactor.content(content)
                )
                if clean is None:
                    self.notes.append(
                        f"left out {path}: a secret is read from it, and cannot be taken out of it"
                    )
                    return
                self.redacted += [path] * (clean != content)
                entry.size, chunks = len(clean), iter([clean])
            else:
                entry.size, chunks = size, redactor.stream(iter(partial(file.read, CHUNK_BYTES), b""))
            yield entry.tobuf()
            for chunk in chunks:
                digest.update(chunk)
                if (written := written + len(chunk)) > entry.size:
                    break
                yield chunk
        if written != entry.size:
            raise WorkspaceError(f"{path} changed while it was being copied: try again")
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
        self.sent[_parts(entry)], self.total = (
            file_print(digest.hexdigest(), entry.mode),
            self.total + written,
        )

    def _redacted(self, path: os.PathLike[str]) -> str:
        return os.fsdecode(self.redactor.content(os.fsencode(path)))


def _parts(entry: tarfile.TarInfo) -> Parts:
    return tuple(entry.name.split("/"))
