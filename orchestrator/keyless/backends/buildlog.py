"""A build's output, and the error that it comes to."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from keyless.host.progress import Activity
from keyless.spec.command import KILLED_CODE
from keyless.spec.errors import BuildError
from keyless.spec.settings import Settings

_LAST_LINES = 15
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_DISK = ", because the engine's disk is full (`keyless image prune` frees some)"
_MEMORY = ", because it ran out of memory"


def cause_in(output: str) -> str:
    if re.search(
        r"no space left on device|disk quota exceeded|ENOSPC|enough free space", output, re.IGNORECASE
    ):
        return _DISK
    return _MEMORY if re.search(r"[Cc]annot allocate memory|out of memory|MemoryError", output) else ""


class BuildLog:
    def __init__(self, path: Path, file: BinaryIO, activity: Activity) -> None:
        self._path = path
        self._file = file
        self._activity = activity
        self._unended = False
        self._lines: deque[str] = deque(maxlen=_LAST_LINES)

    def write(self, data: bytes) -> None:
        with suppress(OSError):  # on a full disk, the last lines still tell
            self._file.write(data)
        text = (self._lines.pop() if self._unended and self._lines else "") + data.decode(errors="replace")
        lines = _COLOURS.sub("", text).splitlines()
        self._lines.extend(line[:500] for line in lines if line.strip())
        self._unended = bool(lines and lines[-1].strip()) and not text.endswith(("\n", "\r"))
        self._activity.update(self._lines[-1] if self._lines else "")

    def failure(self, step: str, code: int | None, *, oom: bool = False) -> BuildError:
        tail = "".join(f"\n  {line}" for line in self._lines)
        cause = _MEMORY if oom else cause_in(tail)
        if code == KILLED_CODE and not cause:
            cause = ": it was killed, which most often means out of memory"
        how = "" if code is None else f" with exit code {code}"
        return BuildError(f"building {step} failed{how}{cause}:{tail}\nThe full log is {self._path}")


@contextmanager
def build_log(settings: Settings, reference: str, activity: Activity) -> Iterator[BuildLog]:
    path = settings.state_folder("builds") / f"{reference.split('/')[1].replace(':', '-')}.log"
    with path.open("wb", buffering=0) as file:
        yield BuildLog(path, file, activity)
