"""Reads and writes a sandbox's files by running commands in it, so that its permissions apply."""

import errno
import os
from collections.abc import Callable

from keyless import errors
from keyless.sandbox.command import Capture, Command, Process, chunks_of

MAX_FILE_BYTES = 256 * 1024**2

_SECONDS = 600
# Linux's words, whatever the host is.
_ERRORS: dict[str, tuple[type[errors.FileError], int]] = {
    "No such file or directory": (errors.FileNotFound, errno.ENOENT),
    "Permission denied": (errors.PermissionDenied, errno.EACCES),
    "Operation not permitted": (errors.PermissionDenied, errno.EPERM),
    "Read-only file system": (errors.PermissionDenied, errno.EROFS),
    "Is a directory": (errors.IsADirectory, errno.EISDIR),
    "Not a directory": (errors.NotADirectory, errno.ENOTDIR),
    "File exists": (errors.NotADirectory, errno.ENOTDIR),
}
_NOT_SPECIAL = """if [ -d "$1" ]; then echo Is a directory >&2; exit 1; fi
if [ -e "$1" ] && [ ! -f "$1" ]; then echo it is not a regular file >&2; exit 1; fi
"""
_READ = _NOT_SPECIAL + 'exec head -c "$2" "$1"'
_WRITE = _NOT_SPECIAL + 'mkdir -p "${1%/*}/" && exec tee "$1" >/dev/null'
_LIST = """ls "$1/." >/dev/null && cd "$1" || exit
for name in * .[!.]* ..?*; do if [ -e "$name" ] || [ -L "$name" ]; then printf '%s\\0' "$name"; fi; done"""


class Files:
    def __init__(self, start: Callable[[Command], Process], system_path: str) -> None:
        self._start = start
        self._env = {"PATH": system_path, "LC_ALL": "C"}

    async def read(self, path: str, user: str | None, limit: int) -> bytes:
        return await self.run(_READ, path, str(limit + 1), user=user, limit=limit)

    async def write(self, path: str, content: bytes, user: str | None) -> None:
        await self.run(_WRITE, path, user=user, stdin=content)

    async def list(self, path: str, user: str | None) -> list[str]:
        return sorted(map(os.fsdecode, (await self.run(_LIST, path, user=user)).split(b"\0")[:-1]))

    async def run(
        self,
        script: str,
        path: str,
        *arguments: str,
        user: str | None = None,
        stdin: bytes | None = None,
        limit: int = MAX_FILE_BYTES,
    ) -> bytes:
        """The output of a script about the path in "$1", which never starts with a hyphen."""
        argv = ["/bin/sh", "-c", script, "keyless", path if path.startswith("/") else f"./{path}", *arguments]
        output, complaint = Capture(limit), Capture(1000, keep_end=True)
        process = self._start(Command(argv, user, env=self._env, timeout=_SECONDS))
        ending = await process.run(None if stdin is None else chunks_of(stdin), output, complaint)
        if output.truncated:
            raise too_large(path, limit)
        if ending.code:
            raise file_error(complaint.text or f"its command ended with {ending.code}", path)
        return bytes(output.data)


def file_error(complaint: str, path: str) -> errors.FileError:
    for words, (kind, number) in _ERRORS.items():
        if complaint.endswith(words):
            return kind(number, os.strerror(number), path)
    return errors.FileError(errno.EIO, complaint, path)


def too_large(path: str, limit: int) -> errors.FileTooLarge:
    return errors.FileTooLarge(errno.EFBIG, f"over the limit of {limit} bytes, so copy it instead", path)
