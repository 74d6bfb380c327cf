"""Files in a folder of the host's, reached by descriptor, so that no link on the way is ever followed."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from keyless.workspaces.manifest import FOLDER, file_print, link_print

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
ASIDE = ".from-sandbox"

_STEM_BYTES = 230  # with the ending of a file that is set aside, what most file systems take


def open_in(folder: int, name: str, mode: str, permissions: int = 0o666) -> IO[bytes]:
    def opener(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, permissions, dir_fd=folder)

    return open(name, mode, opener=opener)


def status_in(folder: int, name: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    return None


def stamp(status: os.stat_result | None) -> object:
    """It differs once a file has been written to or replaced."""
    return status and (status.st_ino, status.st_size, status.st_ctime_ns)


def fingerprint_in(folder: int, name: str) -> str | None:
    """None if nothing has that name. What cannot be read is unlike anything."""
    if not (status := status_in(folder, name)):
        return None
    if stat.S_ISLNK(status.st_mode):
        return link_print(os.readlink(name, dir_fd=folder))
    if stat.S_ISREG(status.st_mode):
        with suppress(PermissionError), open_in(folder, name, "rb") as file:
            return file_print(digest_of(file), status.st_mode)
    return FOLDER if stat.S_ISDIR(status.st_mode) else "unknown"


def digest_of(file: IO[bytes]) -> str:
    return str(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]


@contextmanager
def opened(top: Path, name: str) -> Iterator[int]:
    """The folder of that name below the top."""
    folder = os.open(top, OPEN_FOLDER)
    try:
        for part in filter(None, name.split("/")):
            parent, folder = folder, os.open(part, OPEN_FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def asides(name: str) -> Iterator[str]:
    stem = name if len(os.fsencode(name)) <= _STEM_BYTES else name[: _STEM_BYTES // 4]
    return (f"{stem}{ASIDE}" + f".{number}" * (number > 1) for number in count(1))


def set_aside(folder: int, name: str) -> str:
    """Returns its new name."""
    aside = next(each for each in asides(name) if not status_in(folder, each))
    if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
        os.fchmod(folder, mode | stat.S_IWUSR)
    os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
    return aside
