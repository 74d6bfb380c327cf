"""Appends records to a run's audit log. docs/audit-log.md describes the format."""

import fcntl
import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from keyless_gateway import limits
from keyless_gateway.audit import chain
from keyless_gateway.errors import AuditError

FORMAT = 1

_encode = json.JSONEncoder(separators=(",", ":")).encode


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class AuditLog:
    """Writes are synchronous: when `write` returns, the kernel has the whole record."""

    def __init__(
        self,
        path: Path,
        about: Mapping[str, object],
        key: Ed25519PrivateKey,
        most_bytes: int = limits.LOG_BYTES,
    ) -> None:
        self.path = path
        self.failures = 0
        self._key = key
        self._most_bytes = most_bytes
        self._size = self._count = 0
        self._hash = b""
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

    @property
    def is_full(self) -> bool:
        return 0 < self._most_bytes <= self._size

    def write(self, record: Mapping[str, object]) -> None:
        if self.is_full and record["type"] in ("begin", "row"):  # what has begun may still end
            self.failures += 1
            raise AuditError(f"the audit log {self.path} has reached its limit: raise `log_size`")
        if self._count % chain.RECORDS_PER_CHECKPOINT == 1:
            self._sign("checkpoint")
        self._append(record)

    def _sign(self, record_type: str) -> None:
        signature = self._key.sign(chain.signed_text(record_type, self._hash))
        self._append({"type": record_type, "signature": signature.hex()})

    def _append(self, record: Mapping[str, object]) -> None:
        body = b'{"n":%d,%b' % (self._count + 1, _encode(record).encode()[1:-1])
        digest = chain.link(self._hash, body)
        line = b'%b%b%b"}\n' % (body, chain.HASH_FIELD, digest)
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
        self._size, self._count, self._hash = self._size + len(line), self._count + 1, digest

    def note(self, event: str, **details: object) -> None:
        self.write({"type": "event", "time": now(), "event": event, **details})

    def close(self) -> None:
        with suppress(AuditError, OSError):
            self._sign("seal")
            os.fsync(self._fd)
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
