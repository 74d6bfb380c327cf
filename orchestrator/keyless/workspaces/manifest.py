"""What the host and a sandbox last agreed that each file held. A copy back is judged against it."""

import hashlib
import json
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

from keyless.host.files import read_record, write_whole
from keyless.spec.errors import DiskError
from keyless_policies.options import WORKSPACE

FOLDER = "d"

type Parts = tuple[str, ...]


def file_print(digest: str, mode: int) -> str:
    return f"{'x' if mode & 0o100 else 'f'}{digest}"


def is_file(fingerprint: str | None) -> bool:
    return (fingerprint or "").startswith(("f", "x"))


def link_print(target: str) -> str:
    return f"l{hashlib.sha256(target.encode(errors='surrogateescape')).hexdigest()}"


@dataclass
class Baseline:
    """A manifest's word on one copy. Paths are from the folder that is copied into. By default it knows nothing."""

    prints: dict[str, str] = field(default_factory=dict)
    start: Parts = ()  # that folder's place in the workspace
    elsewhere: Sequence[Mapping[str, str]] = ()  # what went to or came from other folders of the host
    merges: bool = False  # if not, it is `cp`, which replaces whatever has no baseline

    def get(self, parts: Parts) -> str | None:
        return self.prints.get(self._key(parts))

    def record(self, parts: Parts, fingerprint: str) -> None:
        self.prints[self._key(parts)] = fingerprint

    def record_all(self, prints: Mapping[str, str]) -> None:
        start = "".join(f"{part}/" for part in self.start)
        self.prints |= {start + name: each for name, each in prints.items()}

    def is_unchanged(self, parts: Parts, in_sandbox: str) -> bool:
        """If so, whatever the host has there now is the newer."""
        return self.merges and self.get(parts) == in_sandbox

    def objection(self, parts: Parts, on_host: str | None) -> str | None:
        """Why what the host has there, or that it has nothing, must stay."""
        if (agreed := self.get(parts)) is not None:
            if on_host is None:
                return "was deleted on the host" if self.merges and agreed != FOLDER else None
            return None if on_host == agreed else "changed on the host"
        if (
            not self.merges
            or on_host is None
            or on_host in (each.get(self._key(parts)) for each in self.elsewhere)
        ):
            return None
        return "is not the version that went in"

    def _key(self, parts: Parts) -> str:
        return "/".join((*self.start, *parts))


@dataclass
class Manifest:
    format: int = 1
    folders: dict[str, dict[str, str]] = field(default_factory=dict)  # by the host's folder, then by path
    redacted: set[str] = field(default_factory=set)  # the host's files that went in with placeholders
    absent: set[str] = field(default_factory=set)  # the sandbox's places for what was hidden, or is its own
    sent_bytes: int = 0
    stamps: dict[str, str] = field(default_factory=dict)  # of the sandbox's files, when all were last copied
    stamped_for: str = ""  # the host's folder that they were copied from or to

    def agree(self, folder: Path, listing: dict[str, str]) -> None:
        self.stamps, self.stamped_for = listing, str(folder)

    @classmethod
    def load(cls, path: Path) -> Self:
        """If there is none to read, nothing is known, and so nothing that differs is overwritten."""
        manifest = read_record(path, cls)
        return manifest if manifest and manifest.format == cls.format else cls()

    def save(self, path: Path, must_be_current: bool) -> None:
        """Raises DiskError. An outdated one could take a change for none, so it goes even then."""
        content = json.dumps(
            {**vars(self), "redacted": sorted(self.redacted), "absent": sorted(self.absent)}
        ).encode()
        try:
            write_whole(path, content)
        except DiskError:
            if must_be_current:
                with suppress(OSError, DiskError):
                    path.unlink()
                    write_whole(path, content)  # in the room that this has made
            raise

    def baseline(self, on_host: Path, in_sandbox: str, *, merges: bool = False) -> Baseline:
        """For a copy between two folders. It is kept only if they have one place in a project and the workspace."""
        place = PurePosixPath(posixpath.normpath(in_sandbox))
        if place.is_relative_to(WORKSPACE):
            start = place.relative_to(WORKSPACE).parts
            if (depth := len(on_host.parts) - len(start)) > 0 and on_host.parts[depth:] == start:
                prints = self.folders.setdefault(str(Path(*on_host.parts[:depth])), {})
                return Baseline(
                    prints, start, [each for each in self.folders.values() if each is not prints], merges
                )
        return Baseline()
