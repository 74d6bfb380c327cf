"""The wire for an engine anywhere: the sidecar multiplexes the sandbox's traffic over its attached streams."""

import socket
from contextlib import suppress
from functools import partial
from typing import cast

import trio

from keyless.engines.attach import STDOUT, Attachment
from keyless.wires.relay_program import (
    CLOSE,
    CREDIT,
    DATA,
    END,
    HEAD,
    MOST_STREAMS,
    OPEN,
    PLACE,
    QUERY,
    READY,
    RESET,
    WINDOW,
    take_frames,
)
from keyless_gateway import Broken, Incoming, Query

_QUERIES_WAITING = 1024
_BACKLOG_BYTES = 1024**2


class RelayWire:
    def __init__(self, sidecar: Attachment) -> None:
        self.ready = trio.Event()
        self.complaints = b""
        self.streams: dict[int, RelayStream] = {}
        self._sidecar = sidecar
        self._input, self._output = bytearray(), bytearray()
        self._output_ready = trio.lowlevel.ParkingLot()
        self._arrivals, self._arrived = trio.open_memory_channel[Incoming](MOST_STREAMS)
        self._asked, self._queries = trio.open_memory_channel[Query](_QUERIES_WAITING)

    async def accept(self) -> Incoming:
        return await self._arrived.receive()

    async def next_query(self) -> Query:
        return await self._queries.receive()

    async def run(self) -> None:
        """Returns when the sidecar has ended, or has stopped making sense."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                with suppress(ValueError):
                    while piece := await self._sidecar.receive():
                        if piece[0] == STDOUT:
                            self.feed(piece[1])
                        else:
                            self.complaints = (self.complaints + piece[1])[-1000:]
                nursery.cancel_scope.cancel()
        finally:
            for stream in list(self.streams.values()):
                stream.deliver(RESET, b"")

    def feed(self, data: bytes) -> None:
        """Raises ValueError."""
        self._input += data
        for kind, number, payload in take_frames(self._input):
            if kind in (OPEN, QUERY):
                self._arrive(kind, number, payload)
            elif kind == READY:
                self.ready.set()
            elif stream := self.streams.get(number):
                stream.deliver(kind, payload)

    def queue(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._output += HEAD.pack(kind, number, len(payload))
        self._output += payload
        self._output_ready.unpark_all()

    def _arrive(self, kind: int, number: int, payload: bytes) -> None:
        if len(payload) < PLACE.size or (
            kind == OPEN and (number in self.streams or len(self.streams) >= MOST_STREAMS)
        ):
            raise ValueError("not a frame")
        port, address = PLACE.unpack_from(payload)
        with suppress(trio.WouldBlock):  # DNS clients ask again
            if kind == QUERY:
                self._asked.send_nowait(
                    Query(payload[PLACE.size :], partial(self._reply, payload[: PLACE.size]))
                )
            else:
                self.streams[number] = RelayStream(self, number)
                self._arrivals.send_nowait(Incoming(self.streams[number], socket.inet_ntoa(address), port))

    async def _reply(self, sender: bytes, answer: bytes) -> None:
        if len(self._output) < _BACKLOG_BYTES:
            self.queue(QUERY, 0, sender + answer)

    async def _write(self) -> None:
        with suppress(Broken):
            while True:
                while not self._output:
                    await self._output_ready.park()
                data, self._output = self._output, bytearray()
                await self._sidecar.send(cast(bytes, data))  # not copied


class RelayStream:
    def __init__(self, wire: RelayWire, number: int) -> None:
        self._wire = wire
        self._number = number
        self._buffer = bytearray()
        self._credit = WINDOW
        self._taken = 0
        self._ended = self._broken = False
        self._changed = trio.lowlevel.ParkingLot()

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == DATA:
            self._buffer += payload
        elif kind == CREDIT:
            self._credit += int.from_bytes(payload)
        self._ended |= kind == END
        self._broken |= kind == RESET
        if max(len(self._buffer), self._credit) > WINDOW:
            raise ValueError("the window was overrun")
        self._changed.unpark_all()

    async def receive(self) -> bytes:
        if self._buffer or self._ended:
            await trio.lowlevel.checkpoint()
        while not (self._buffer or self._ended):
            await self._wait()
        data, self._buffer = bytes(self._buffer), bytearray()
        self._taken += len(data)
        if self._taken >= WINDOW // 4:
            self._wire.queue(CREDIT, self._number, self._taken.to_bytes(4))
            self._taken = 0
        return data

    async def send(self, data: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        while data:
            while self._broken or not self._credit:
                await self._wait()
            piece, data = data[: self._credit], data[self._credit :]
            self._credit -= len(piece)
            self._wire.queue(DATA, self._number, piece)

    async def send_eof(self) -> None:
        if not self._broken:
            self._wire.queue(END, self._number)

    def close(self, *, reset: bool = False) -> None:
        if self._wire.streams.pop(self._number, None):
            self._wire.queue(RESET if reset else CLOSE, self._number)
            self.deliver(RESET, b"")

    async def _wait(self) -> None:
        if self._broken:
            raise Broken("the connection was reset")
        await self._changed.park()
