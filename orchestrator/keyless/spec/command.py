"""A command to run in a sandbox, and how it ended."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

type Outcome = Literal["exited", "timeout", "oom", "budget"]
type Sink = Callable[[bytes], Awaitable[None]]

TIMEOUT_CODE = 124
KILLED_CODE = 137
STOPPED_CODE = 143
CHUNK_BYTES = 256 * 1024
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    user: str | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    terminal: Sequence[int] | None = None  # rows and columns
    keeps_awake: bool = True  # if not, only its output counts against the idle time-out
    service: str | None = None  # where it runs, in place of the sandbox
    is_witnessed: bool = False  # by the witness that its guest has been given


@dataclass(frozen=True)
class Exit:
    code: int
    outcome: Outcome
    oom_kills: int = 0  # of any process in the sandbox, while the command ran
    why: str = ""  # if a budget ended it


class Process(Protocol):
    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        """If this is cancelled, the command is ended inside the sandbox too."""

    async def signal(self, name: str) -> None: ...

    async def resize(self, rows: int, columns: int) -> None: ...


class Capture:
    """Keeps the start of a stream, or its end, and drops the rest as it arrives."""

    def __init__(self, limit: int, *, keep_end: bool = False) -> None:
        self.data = bytearray()
        self.truncated = False
        self._limit = limit
        self._keep_end = keep_end

    async def __call__(self, data: bytes) -> None:
        self.data += data
        if (excess := len(self.data) - self._limit) > 0:
            del self.data[slice(excess) if self._keep_end else slice(self._limit, None)]
            self.truncated = True

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace").strip()


async def chunks_of(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield data[start : start + CHUNK_BYTES]


def shell(script: str | Sequence[str]) -> list[str]:
    """Text is a shell script, and a list is a program and its arguments."""
    return ["/bin/sh", "-c", script] if isinstance(script, str) else [str(word) for word in script]
