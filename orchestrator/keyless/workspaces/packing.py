"""Packs the host's files for a sandbox, with placeholders in place of real values. It blocks."""

import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from keyless.guest.program import trees
from keyless.guest.program.trees import Entry
from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import WorkspaceError
from keyless.workspaces.manifest import FOLDER, Parts, file_print, link_print
from keyless_gateway import Redactor

_WHOLE_FILE_BYTES = 8 * 1024**2


@dataclass
class Packer:
    redactor: Redactor
    left_out: Collection[Path] = ()
    mode: Callable[[int, Path], int] = lambda mode, path: mode & 0o777
    sent: dict[Parts, str] = field(default_factory=dict)  # the fingerprint of what the sandbox got
    redacted: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    total: int = 0

    def pack(self, top: Path, name: str) -> Iterator[bytes]:
        """A file or folder, for a guest. With no name, only the folder's content."""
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

    def _entry(self, path: Path, place: PurePosixPath, status: os.stat_result) -> Iterator[bytes]:
        mode = self.mode(status.st_mode, path)
        entry = Entry(trees.FILE, mode, int(status.st_mtime), status.st_size, self._redacted(place))
        if stat.S_ISDIR(status.st_mode):
            self.sent[_parts(entry)] = FOLDER
            yield entry._replace(kind=trees.FOLDER).holding(b"")
        elif stat.S_ISLNK(status.st_mode):
            self.sent[_parts(entry)] = link_print(target := self._redacted(path.readlink()))
            yield entry._replace(kind=trees.LINK).holding(os.fsencode(target))
        elif stat.S_ISREG(status.st_mode):
            yield from self._file(path, entry)

    def _file(self, path: Path, entry: Entry) -> Iterator[bytes]:
        digest, written, redactor = hashlib.sha256(), 0, self.redactor
        # A sandbox that shares the folder could have put a link here since we looked.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW)) as file:
            if entry.size <= _WHOLE_FILE_BYTES or path in redactor.sources:
                content = file.read(entry.size)
                clean = (
                    redactor.source(path, content) if path in redactor.sources else redactor.content(content)
                )
                if clean is None:
                    self.notes.append(
                        f"left out {path}: a secret is read from it, and cannot be taken out of it"
                    )
                    return
                self.redacted += [path] * (clean != content)
                entry, chunks = entry._replace(size=len(clean)), iter([clean])
            else:
                chunks = redactor.stream(iter(partial(file.read, CHUNK_BYTES), b""))
            yield entry.packed()
            for chunk in chunks:
                digest.update(chunk)
                if (written := written + len(chunk)) > entry.size:
                    break
                yield chunk
        if written != entry.size:
            raise WorkspaceError(f"{path} changed while it was being copied: try again")
        self.sent[_parts(entry)] = file_print(digest.hexdigest(), entry.mode)
        self.total += written

    def _redacted(self, path: os.PathLike[str]) -> str:
        return os.fsdecode(self.redactor.content(os.fsencode(path)))


def _parts(entry: Entry) -> Parts:
    return tuple(entry.name.split("/"))
