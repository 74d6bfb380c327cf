"""The host's own files as tar archives, where an engine would make those."""

import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import trio

from keyless.errors import WorkspaceError
from keyless.sandbox.command import CHUNK_BYTES


async def read_archive(path: Path, consume: Callable[[Iterator[bytes]], None]) -> None:
    def pack() -> None:
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                archive.add(path, "top")
            file.seek(0)
            consume(iter(partial(file.read, CHUNK_BYTES), b""))

    await in_thread(pack)


async def in_thread(work: Callable[[], None]) -> None:
    try:
        await trio.to_thread.run_sync(work)
    except OSError as error:
        raise WorkspaceError(f"cannot copy {error.filename or 'the files'}: {error.strerror}") from None
