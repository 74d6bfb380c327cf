"""Appends records to a run's audit log. docs/audit-log.md describes the format."""

import fcntl
import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from keyless_gateway.errors import AuditError

FORMAT = 1

_encode = json.JSONEncoder(separators=(",", ":")).encode


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class AuditLog:
    """Writes are synchronous: when `write` returns, the kernel has the whole record."""

    def __init__(self, path: Path, about: Mapping[str, object]) -> None:
        self.path = path
        self.failures = 0
        self._size = 0
        self._torn = False
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600)
        except OSError as error:
            raise AuditError(f"cannot create the audit log {path}: {error.strerror}") from None
        try:
            self._claim()
            self.write({"type": "run", "format": FORMAT, "time": now(), **about})
        except AuditError:
            os.close(self._fd)
            raise

    def write(self, record: Mapping[str, object]) -> None:
        line = _encode(record).encode() + b"\n"
        try:
            if self._torn:
                os.ftruncate(self._fd, self._size)
            self._torn = True
            written = 0
            while written < len(line):
                written += os.write(self._fd, line[written:])
        except OSError as error:
            self.failures += 1
            with suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise AuditError(f"cannot write the audit log {self.path}: {error.strerror}") from None
        self._torn = False
        self._size += len(line)

    def note(self, event: str, **details: object) -> None:
        self.write({"type": "event", "time": now(), "event": event, **details})

    def close(self) -> None:
        os.close(self._fd)
        self._fd = -1

    def _claim(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(self._fd)
            if status.st_size or not stat.S_ISREG(status.st_mode):
                raise AuditError(
                    f"{self.path} already exists, and each run needs a new audit log: name another"
                )
            os.fchmod(self._fd, 0o600)
        except BlockingIOError:
            raise AuditError(f"another run is writing {self.path}: name another audit log") from None
        except OSError as error:
            raise AuditError(f"cannot make the audit log {self.path} private: {error.strerror}") from None
