"""Many channels over one stream, each with its own flow control. No I/O.

The guest, the relay and a named sandbox's socket all speak this. Only one end of a stream opens channels.
"""

import json
import struct
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

HEAD = struct.Struct("!BII")  # the kind, the channel's number, the length of what follows
# Data is of three sorts, which keep their order. A NOTE is a little JSON, and overtakes them.
OPEN, DATA, ERRORS, ANSWER, NOTE, CREDIT, END, CLOSE, RESET, DATAGRAM = range(10)

WINDOW = 1024**2  # neither end sends more on a channel than this before the other has taken it
CHUNK_BYTES = 256 * 1024
REQUEST_BYTES = 16 * 1024**2
BYTES_AFTER_EXIT = 4 * 1024**2  # of each of a command's outputs: more than a pipe and a filter hold
NOTE_BYTES = 16 * 1024
BACKLOG_BYTES = 2 * 1024**2

_PIECE_COST = 128  # so that a window of tiny pieces takes no more memory than one of large pieces
_MOST_NOTES = 64


class Lot(Protocol):
    async def park(self) -> None: ...

    def unpark_all(self) -> object: ...


def frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(kind, number, len(payload)) + payload


def _as_object(payload: bytes) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(payload), dict):
            return parsed
    except RecursionError:
        pass
    raise ValueError("not a JSON object")


class Multiplexer:
    """A subclass fits it to an event loop."""

    new_lot: Callable[[], Lot]
    Broken: type[Exception]

    def __init__(
        self,
        accept: Callable[["Channel", dict[str, Any]], None] | None = None,
        on_datagram: Callable[[bytes], None] = lambda payload: None,
    ) -> None:
        self.channels: dict[int, Channel] = {}
        self.unread, self.unsent = bytearray(), bytearray()
        self.is_over = False
        self.drained, self._filled = self.new_lot(), self.new_lot()
        self._accept = accept
        self._on_datagram = on_datagram
        self._count = 0

    async def pause(self) -> None:
        """Lets other tasks run."""
        raise NotImplementedError

    def open(self, request: dict[str, Any]) -> "Channel":
        """Raises ValueError if the request is too long."""
        if len(payload := json.dumps(request).encode()) > REQUEST_BYTES:
            raise ValueError(f"it is over the limit of {REQUEST_BYTES} bytes")
        self._count = self._count % 0xFFFFFFFF + 1
        channel = self.channels[self._count] = Channel(self, self._count)
        self.queue(OPEN, self._count, payload)
        return channel

    def queue(self, kind: int, number: int, payload: bytes | memoryview = b"") -> None:
        if not self.is_over:
            self.unsent += HEAD.pack(kind, number, len(payload))
            self.unsent += payload
            self._filled.unpark_all()

    def send_datagram(self, payload: bytes) -> None:
        if len(self.unsent) < BACKLOG_BYTES:
            self.queue(DATAGRAM, 0, payload)

    async def next_output(self) -> bytearray:
        while not self.unsent:
            await self._filled.park()
        output, self.unsent = self.unsent, bytearray()
        self.drained.unpark_all()
        return output

    def feed(self, data: bytes) -> None:
        """Raises ValueError if the other end makes no sense."""
        self.unread += data
        position = 0
        with memoryview(self.unread) as view:
            while len(view) - position >= HEAD.size:
                kind, number, length = HEAD.unpack_from(view, position)
                most = WINDOW if DATA <= kind <= ANSWER else REQUEST_BYTES if kind == OPEN else NOTE_BYTES
                if kind > DATAGRAM or length > most or (kind == OPEN and not self._accept):
                    raise ValueError("not a frame")
                if (end := position + HEAD.size + length) > len(view):
                    break
                self._deliver(kind, number, bytes(view[end - length : end]))
                position = end
        del self.unread[:position]

    def break_off(self) -> None:
        self.is_over, self.unsent = True, bytearray()
        self.drained.unpark_all()
        for channel in self.channels.values():
            channel.deliver(RESET, b"")

    def _deliver(self, kind: int, number: int, payload: bytes) -> None:
        if kind == DATAGRAM:
            self._on_datagram(payload)
        elif kind == OPEN:
            if not self._accept or number in self.channels:
                raise ValueError("a channel was opened twice")
            request, self.channels[number] = _as_object(payload), Channel(self, number)
            self._accept(self.channels[number], request)
        elif channel := self.channels.get(number):
            channel.deliver(kind, payload)


class Channel:
    """What waits raises the multiplexer's Broken, once it can wait in vain."""

    def __init__(self, multiplexer: Multiplexer, number: int) -> None:
        self.is_closed = self.is_reset = multiplexer.is_over  # by either end
        self._multiplexer = multiplexer
        self._number = number
        self._pieces: deque[tuple[int, bytes]] = deque()
        self._notes: deque[bytes] = deque(maxlen=_MOST_NOTES)
        self._credit = self._room = WINDOW
        self._taken = 0
        self._has_ended = False
        self._changed = multiplexer.new_lot()

    def deliver(self, kind: int, payload: bytes) -> None:
        if DATA <= kind <= ANSWER:
            self._room -= len(payload) + _PIECE_COST
            if self._room < 0 or not payload:
                raise ValueError("the window was overrun")
            self._pieces.append((kind, payload))
        elif kind == NOTE:
            self._notes.append(payload)
        elif kind == CREDIT:
            self._credit = min(self._credit + int.from_bytes(payload[:4]), WINDOW)
        elif not self.is_closed:
            self._has_ended |= kind != RESET
            self.is_closed, self.is_reset = kind != END, kind == RESET
        self._changed.unpark_all()

    async def next_piece(self) -> tuple[int, bytes] | None:
        """A sort of data with some bytes, or None at the end."""
        if self._pieces or self._has_ended:
            await self._multiplexer.pause()
        while not (self._pieces or self._has_ended):
            await self._wait()
        return self._take() if self._pieces else None

    async def receive(self) -> bytes:
        """All that has come, or no bytes at the end."""
        first = await self.next_piece()
        return b"".join([first[1], *(self._take()[1] for _ in range(len(self._pieces)))]) if first else b""

    async def send(self, data: bytes, kind: int = DATA) -> None:
        multiplexer, rest = self._multiplexer, memoryview(data)
        while rest:
            if self.is_closed or self._credit <= _PIECE_COST:
                await self._wait()
            elif len(multiplexer.unsent) > BACKLOG_BYTES:  # credit can be given by an end that does not read
                await multiplexer.drained.park()
            else:
                piece, rest = rest[: self._credit - _PIECE_COST], rest[self._credit - _PIECE_COST :]
                self._credit -= len(piece) + _PIECE_COST
                multiplexer.queue(kind, self._number, piece)

    async def send_eof(self) -> None:
        self.tell(END)

    def note(self, **fields: object) -> None:
        self.tell(NOTE, json.dumps(fields).encode())

    async def next_note(self) -> dict[str, Any]:
        """It may also raise ValueError."""
        while not self._notes:
            await self._wait()
        return _as_object(self._notes.popleft())

    async def until_closed(self) -> None:
        while not self.is_closed:
            await self._changed.park()

    def tell(self, kind: int, payload: bytes = b"") -> None:
        if not self.is_closed:
            self._multiplexer.queue(kind, self._number, payload)

    def close(self, *, reset: bool = False) -> None:
        """What was sent still arrives. With `reset`, the other end then gets an error, and not an end."""
        if self._multiplexer.channels.pop(self._number, None):
            self._multiplexer.queue(RESET if reset else CLOSE, self._number)
            self.deliver(RESET, b"")

    def _take(self) -> tuple[int, bytes]:
        piece = self._pieces.popleft()
        self._taken += len(piece[1]) + _PIECE_COST
        if self._taken >= WINDOW // 4:
            self.tell(CREDIT, self._taken.to_bytes(4))
            self._room, self._taken = self._room + self._taken, 0
        return piece

    async def _wait(self) -> None:
        if self.is_closed:
            raise self._multiplexer.Broken("the connection was reset")
        await self._changed.park()
