"""Messages between a sandbox's owner and other processes: a JSON head, and a body of bytes."""

import json
import struct
from typing import Any

import trio

from keyless import errors
from keyless_gateway import AuditError, Broken, ByteStream, SecretError
from keyless_policies.errors import KeylessError, PolicyError

type Head = dict[str, Any]

_LENGTHS = struct.Struct("!II")
_ERRORS = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), AuditError, SecretError, PolicyError)
    if isinstance(kind, type) and issubclass(kind, KeylessError)
}


class Line:
    """Both methods raise Broken."""

    def __init__(self, stream: ByteStream) -> None:
        self.close = stream.close
        self._stream = stream
        self._buffer = bytearray()
        self._sending = trio.Lock()

    async def send(self, head: Head, body: bytes = b"") -> None:
        text = json.dumps(head).encode()
        async with self._sending:
            await self._stream.send(_LENGTHS.pack(len(text), len(body)) + text + body)

    async def receive(self) -> tuple[Head, bytes]:
        head_length, body_length = _LENGTHS.unpack(await self._take(_LENGTHS.size))
        return json.loads(await self._take(head_length)), await self._take(body_length)

    async def _take(self, count: int) -> bytes:
        while len(self._buffer) < count:
            if not (data := await self._stream.receive()):
                raise Broken("the connection closed")
            self._buffer += data
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken


def describe_error(error: KeylessError) -> Head:
    arguments = [error.errno, error.strerror, error.filename] if isinstance(error, OSError) else [str(error)]
    return {"error": type(error).__name__, "arguments": arguments}


def raise_if_error(head: Head) -> None:
    if "error" in head:
        raise _ERRORS.get(head["error"], KeylessError)(*head["arguments"])
