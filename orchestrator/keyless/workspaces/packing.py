"""Packs the host's files for a sandbox, with placeholders in place of real values. It blocks."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from keyless.guest.program import trees
from keyless.guest.program.trees import Entry
from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import WorkspaceError
from keyless.workspaces import private
from keyless.workspaces.manifest import FOLDER, file_print, link_print
from keyless_gateway import Redactor

_WHOLE_FILE_BYTES = 8 * 1024**2


@dataclass
class Packer:
    redactor: Redactor
    left_out: Collection[Path] = ()
    mode: Callable[[int, str], int] = lambda mode, path: mode
    masked: Mapping[str, bytes] = field(default_factory=dict)  # what goes in place of these files
    count: Callable[[], None] = lambda: None
    sent: dict[str, str] = field(default_factory=dict)  # the fingerprint of what the sandbox got
    redacted: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    total: int = 0

    def pack(self, top: Path, place: str, listing: Mapping[str, str] | None = None) -> Iterator[bytes]:
        """A file or folder, for a guest. With no place, only the folder's content."""
        left_out, start = {os.path.relpath(each, top) for each in self.left_out}, str(top)
        sources = {str(path): path for path in self.redactor.sources}
        for name, stamp in (listing or trees.listing(start, trees.pruning(paths=left_out))).items():
            path = f"{start}/{name}" if name else start
            if not (target := self._redacted(f"{place}/{name}".strip("/"))):
                continue
            self.count()
            try:
                if stamp == "!":
                    os.scandir(path).close()
                elif stamp[0] == "f":
                    yield from self._file(path, target, self.masked.get(name), sources.get(path))
                elif stamp[0] == "d":
                    self.sent[target] = FOLDER
                    yield self._entry(trees.FOLDER, path, target, os.lstat(path)).holding(b"")
                elif stamp[0] == "l":
                    self.sent[target] = link_print(text := self._redacted(os.readlink(path)))  # noqa: PTH115
                    yield Entry(trees.LINK, 0, 0, 0, target).holding(os.fsencode(text))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise WorkspaceError(
                    f"cannot copy {path}: {error.strerror}. To leave it out, pass --hide"
                ) from None

    def _entry(self, kind: bytes, path: str, target: str, status: os.stat_result) -> Entry:
        return Entry(kind, self.mode(status.st_mode, path), int(status.st_mtime), status.st_size, target)

    def _file(self, path: str, target: str, masked: bytes | None, source: Path | None) -> Iterator[bytes]:
        digest, written, redactor = hashlib.sha256(), 0, self.redactor
        with private.open_file(path) as file:
            entry = self._entry(trees.FILE, path, target, os.fstat(file.fileno()))
            if entry.size <= _WHOLE_FILE_BYTES or source or masked is not None:
                content = file.read(entry.size)
                clean = masked or (redactor.source(source, content) if source else redactor.content(content))
                if clean is None:
                    self.notes.append(
                        f"left out {path}: a secret is read from it, and cannot be taken out of it"
                    )
                    return
                is_changed, entry, chunks = clean != content, entry._replace(size=len(clean)), iter([clean])
            else:
                is_changed = bool(private.values_in(path, redactor))
                chunks = iter(partial(file.read, CHUNK_BYTES), b"")
                chunks = redactor.stream(chunks) if redactor.has_values else chunks
            yield entry.packed()
            for chunk in chunks:
                digest.update(chunk)
                if (written := written + len(chunk)) > entry.size:
                    break
                yield chunk
        if written != entry.size:
            raise WorkspaceError(f"{path} changed while it was being copied: try again")
        self.sent[target] = file_print(digest.hexdigest(), entry.mode)
        self.redacted += [path] * is_changed
        self.total += written

    def _redacted(self, text: str) -> str:
        return os.fsdecode(self.redactor.content(os.fsencode(text))) if self.redactor.has_values else text
