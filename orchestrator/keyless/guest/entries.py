"""Reads the tree that a guest sends. It blocks."""

import io
import os
from collections.abc import Iterator
from typing import IO, Any

from keyless.guest.program.trees import FILE, HEAD, Entry
from keyless.spec.errors import WorkspaceError

_TEXT_BYTES = 4096  # of a link's target


class _Pieces(io.RawIOBase):
    """As much of the stream as `left` says."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.left = 0
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def has_more(self) -> bool:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        return bool(self._rest)

    def take(self, count: int) -> bytes:
        self.left = count
        return self.readall()

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.next(self.left), b""))

    def readinto(self, buffer: Any) -> int:
        piece = self.next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def next(self, most: int) -> memoryview:
        if self.left and not self.has_more():
            raise WorkspaceError("the copy from the sandbox broke off")
        piece = self._rest[: min(most, self.left)]
        self._rest, self.left = self._rest[len(piece) :], self.left - len(piece)
        return piece


def read_entries(chunks: Iterator[bytes]) -> Iterator[tuple[Entry, IO[bytes]]]:
    """Each one's content can be read until the next is asked for. Raises WorkspaceError."""
    stream: Any = _Pieces(chunks)
    while stream.has_more():
        kind, mode, mtime, size, length = HEAD.unpack(stream.take(HEAD.size))
        name = stream.take(length)
        if b"\0" in name or (kind != FILE and size > _TEXT_BYTES):
            raise WorkspaceError("the copy from the sandbox makes no sense")
        stream.left = size
        yield Entry(kind, mode, mtime, size, os.fsdecode(name)), stream
        while stream.next(size):
            pass
