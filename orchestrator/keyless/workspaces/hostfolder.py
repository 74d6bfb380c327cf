"""Files in a folder of the host's, reached by descriptor, so that no link on the way is ever followed."""

import hashlib
import os
import stat
from contextlib import suppress
from typing import IO

from keyless.workspaces.manifest import FOLDER, file_print, link_print

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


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
