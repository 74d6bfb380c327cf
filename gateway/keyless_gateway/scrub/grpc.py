"""Follows the length-prefixed messages of gRPC, gRPC-Web and Connect."""

import struct
from collections.abc import Iterator

from keyless_gateway import limits
from keyless_gateway.scrub.codings import coding_named, unscrubbable

_PREFIX = struct.Struct("!BI")
_COMPRESSED = 1


def is_framed(content_type: str) -> bool:
    return (
        content_type.startswith(("application/grpc", "application/connect+")) and "-text" not in content_type
    )


class Messages:
    """Passes plain messages through as they come. A compressed one is collected and sent on plain."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._buffer = bytearray()
        self._plain_left = 0

    @property
    def between_messages(self) -> bool:
        return not (self._buffer or self._plain_left)

    @property
    def held(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        """Yields pieces, and for each whether it ends both a message and what has arrived."""
        self._buffer += data
        while self._buffer:
            if not self._plain_left:
                if len(self._buffer) < _PREFIX.size:
                    return
                flags, length = _PREFIX.unpack_from(self._buffer)
                if flags & _COMPRESSED:
                    _check_size(length)
                    if len(self._buffer) < _PREFIX.size + length:
                        return
                    plain = self._inflate(self._take(_PREFIX.size + length)[_PREFIX.size :])
                    yield _PREFIX.pack(flags & ~_COMPRESSED, len(plain)) + plain, self.between_messages
                    continue
                self._plain_left = _PREFIX.size + length
            piece = self._take(self._plain_left)
            self._plain_left -= len(piece)
            yield piece, self.between_messages

    def _take(self, count: int) -> bytes:
        piece = bytes(self._buffer[:count])
        del self._buffer[:count]
        return piece

    def _inflate(self, message: bytes) -> bytes:
        coding = coding_named(self._encoding)
        if coding is None:
            raise unscrubbable("a message is compressed, and no header says how")
        plain = bytearray()
        for piece in coding.decode(message):
            plain += piece
            _check_size(len(plain))
        if not coding.complete:
            raise unscrubbable("a compressed message is cut short")
        return bytes(plain)


def _check_size(length: int) -> None:
    if length > limits.MESSAGE_BYTES:
        raise unscrubbable(
            f"a compressed message is over the limit of {limits.MESSAGE_BYTES // limits.MIB} MiB"
        )
