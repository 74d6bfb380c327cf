"""Runs inside the sidecar: carries the namespace's connections and DNS queries over stdin and stdout.

It has only the sidecar image's minimal Python. The owner imports it too, for the format of frames.
"""

import fcntl
import os
import select
import socket
import struct

HEAD = struct.Struct("!BII")  # the kind, the stream's number, the length of what follows
PLACE = struct.Struct("!H4s")  # a port and an address
READY, OPEN, DATA, CREDIT, END, CLOSE, RESET, QUERY = range(8)
# Neither side sends more of a stream than this before the other has passed it on.
WINDOW = 1024**2
MOST_STREAMS = 600

_BACKLOG_BYTES = 1024**2
_SO_ORIGINAL_DST = 80
_PIPE_SIZE = 1031


def frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(kind, number, len(payload)) + payload


def take_frames(buffer: bytearray) -> list[tuple[int, int, bytes]]:
    """Removes the whole frames from its start. Raises ValueError at one that cannot be ours."""
    frames, position = [], 0
    with memoryview(buffer) as view:
        while len(view) - position >= HEAD.size:
            kind, number, length = HEAD.unpack_from(view, position)
            if kind > QUERY or length > WINDOW:
                raise ValueError("not a frame")
            if (end := position + HEAD.size + length) > len(view):
                break
            frames.append((kind, number, bytes(view[end - length : end])))
            position = end
    del buffer[:position]
    return frames


class _Stream:
    def __init__(self, sock: socket.socket, number: int) -> None:
        self.socket = sock
        self.number = number
        self.credit = WINDOW
        self.pending = bytearray()
        self.passed_on = 0
        self.reading = True
        self.then: int | None = None  # END or CLOSE, once nothing is pending


class Relay:
    def __init__(self, listener: socket.socket, queries: socket.socket) -> None:
        self._listener = listener
        self._queries = queries
        self._poll = select.epoll()
        self._streams: dict[int, _Stream] = {}
        self._by_descriptor: dict[int, _Stream] = {}
        self._watched: dict[int, int] = {}
        self._input, self._output = bytearray(), bytearray(frame(READY, 0))
        self._count = 0

    def run(self) -> None:
        for descriptor in (0, 1, self._listener.fileno(), self._queries.fileno()):
            os.set_blocking(descriptor, False)
            try:  # noqa: SIM105
                fcntl.fcntl(descriptor, _PIPE_SIZE, _BACKLOG_BYTES)
            except OSError:
                pass
        self._watch(0, select.EPOLLIN)
        while True:
            self._flush()
            has_room = len(self._output) < _BACKLOG_BYTES
            self._watch(1, select.EPOLLOUT if self._output else 0)
            self._watch(self._queries.fileno(), select.EPOLLIN if has_room else 0)
            self._watch(self._listener.fileno(), select.EPOLLIN if len(self._streams) < MOST_STREAMS else 0)
            for descriptor, _ in self._poll.poll():
                try:
                    if descriptor == 0:
                        if not self._from_owner():
                            return
                    elif descriptor == self._listener.fileno():
                        self._accept()
                    elif descriptor == self._queries.fileno():
                        message, (address, port) = self._queries.recvfrom(4096)
                        self._output += frame(QUERY, 0, PLACE.pack(port, socket.inet_aton(address)) + message)
                    elif stream := self._by_descriptor.get(descriptor):
                        self._move(stream, read=True)
                except OSError:
                    continue

    def _flush(self) -> None:
        try:
            while self._output:
                del self._output[: os.write(1, self._output)]
        except BlockingIOError:
            pass

    def _watch(self, descriptor: int, events: int) -> None:
        before = self._watched.pop(descriptor, 0)
        if events:
            self._watched[descriptor] = events
        if before and not events:
            self._poll.unregister(descriptor)
        elif events != before:
            (self._poll.modify if before else self._poll.register)(descriptor, events)

    def _accept(self) -> None:
        sock, _ = self._listener.accept()
        place = sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)[2:8]
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._count = self._count % 0xFFFFFFFF + 1
        stream = self._streams[self._count] = self._by_descriptor[sock.fileno()] = _Stream(sock, self._count)
        self._output += frame(OPEN, self._count, place)
        self._move(stream, read=True)

    def _from_owner(self) -> bool:
        self._input += (data := os.read(0, _BACKLOG_BYTES))
        for kind, number, payload in take_frames(self._input):
            if kind == QUERY:
                port, address = PLACE.unpack_from(payload)
                try:
                    self._queries.sendto(payload[PLACE.size :], (socket.inet_ntoa(address), port))
                except OSError:
                    continue
            elif stream := self._streams.get(number):
                if kind == DATA:
                    stream.pending += payload
                elif kind == CREDIT:
                    stream.credit += int.from_bytes(payload)
                else:
                    stream.then = kind
                self._move(stream, read=False)
        return bool(data)

    def _move(self, stream: _Stream, *, read: bool) -> None:
        sock = stream.socket
        try:
            if stream.then == RESET:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return self._forget(stream)
            if read and stream.reading and stream.credit:
                self._read(stream)
            self._write(stream)
            if stream.then == CLOSE and not stream.pending:
                return self._forget(stream)
            if stream.then == END and not stream.pending:
                stream.then = None
                sock.shutdown(socket.SHUT_WR)
        except OSError:
            # It keeps its place until the owner lets go, so that opening and resetting cannot outrun the owner.
            stream.reading, stream.pending = False, bytearray()
            self._output += frame(RESET, stream.number)
            if stream.then == CLOSE:
                return self._forget(stream)
        events = select.EPOLLIN if stream.reading and stream.credit else 0
        self._watch(sock.fileno(), events | (select.EPOLLOUT if stream.pending else 0))

    def _read(self, stream: _Stream) -> None:
        try:
            data = stream.socket.recv(stream.credit)
        except BlockingIOError:
            return
        stream.credit, stream.reading = stream.credit - len(data), bool(data)
        self._output += frame(DATA if data else END, stream.number, data)

    def _write(self, stream: _Stream) -> None:
        try:
            count = stream.socket.send(stream.pending) if stream.pending else 0
        except BlockingIOError:
            return
        del stream.pending[:count]
        stream.passed_on += count
        if stream.passed_on >= WINDOW // 4:
            self._output += frame(CREDIT, stream.number, stream.passed_on.to_bytes(4))
            stream.passed_on = 0

    def _forget(self, stream: _Stream) -> None:
        self._watch(stream.socket.fileno(), 0)
        del self._streams[stream.number], self._by_descriptor[stream.socket.fileno()]
        stream.socket.close()
