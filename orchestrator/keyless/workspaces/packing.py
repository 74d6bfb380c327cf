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
from keyless_gateway.scrub.scrubber import StreamScrubber
from keyless_gateway.secrets.vault import Vault

_WHOLE_FILE_BYTES = 8 * 1024**2


@dataclass
class Packer:
    vault: Vault
    user: User
    left_out: Collection[Path] = ()
    sources: Collection[Path] = ()  # secrets' files, which go in only if their value was found and replaced
    mode: Callable[[int, Path], int] = lambda mode, path: mode & 0o777
    sent: dict[Path, str] = field(default_factory=dict)  # the digest of what the sandbox got for each file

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
            entry.type = tarfile.DIRTYPE
            yield entry.tobuf()
        elif stat.S_ISLNK(status.st_mode):
            entry.type, entry.linkname = tarfile.SYMTYPE, self._redacted(path.readlink())
            yield entry.tobuf()
        elif stat.S_ISREG(status.st_mode):
            yield from self._file(path, entry, status.st_size)

    def _file(self, path: Path, entry: tarfile.TarInfo, size: int) -> Iterator[bytes]:
        digest, written = hashlib.sha256(), 0
        # A sandbox that shares the folder could have put a link here since we looked.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW)) as file:
            if size <= _WHOLE_FILE_BYTES:
                clean = self.vault.redact_file(content := file.read(size))
                if path in self.sources and clean == content:
                    return
                entry.size, chunks = len(clean), iter([clean])
            else:
                entry.size, chunks = size, self._streamed(iter(partial(file.read, CHUNK_BYTES), b""))
            yield entry.tobuf()
            for chunk in chunks:
                digest.update(chunk)
                if (written := written + len(chunk)) > entry.size:
                    break
                yield chunk
        if written != entry.size:
            raise WorkspaceError(f"{path} changed while it was being copied: try again")
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
        self.sent[path], self.total = digest.hexdigest(), self.total + written

    def _streamed(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        scrubber = StreamScrubber(self.vault.redactor, keep_length=True)
        yield from map(scrubber.feed, chunks)
        yield scrubber.feed(b"", ends_message=True)

    def _redacted(self, path: os.PathLike[str]) -> str:
        return os.fsdecode(self.vault.redact_file(os.fsencode(path)))
