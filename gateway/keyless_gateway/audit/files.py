"""A log as a file."""

import fcntl
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from keyless_gateway.errors import AuditError

MAX_LINE_BYTES = 8 * 1024**2


def opened(path: Path) -> BufferedReader:
    try:
        file = path.open("rb")
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from None
    if not (file.seekable() and file.peek(1)):
        with file:
            why = (
                "is empty, so it is not a keyless audit log"
                if file.seekable()
                else "is a pipe: save it to a file first"
            )
        raise AuditError(f"{path} {why}")
    return file


def is_live(path: Path) -> bool:
    """Whether its run is still writing it."""
    with suppress(OSError), path.open("rb") as file:
        try:
            # A writer takes its lock before its first byte, and must not find us holding one.
            if path.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
