"""A container's standard streams.

The SDK's own sockets can lose the first bytes of output to its response buffer, and they block a thread.
"""

import json
import ssl
import struct
from typing import Any
from urllib.parse import urlsplit

import h11
import trio

from keyless.spec.errors import EngineError
from keyless_gateway import Broken, ByteStream, SocketStream

_STDERR = 2
_FRAME = struct.Struct("!BxxxI")
_COMPLAINT_BYTES = 1000


class Attachment:
    """A stream of its stdin and stdout."""

    def __init__(self, stream: ByteStream, received: bytes) -> None:
        self.complaints = b""
        self._stream = stream
        self._buffer = bytearray(received)

    async def receive(self) -> bytes:
        while not (output := self._take_output()):
            try:
                data = await self._stream.receive()
            except Broken:
                data = b""
            if not data:
                break
            self._buffer += data
        return output

    async def send(self, data: bytes) -> None:
        await self._stream.send(data)

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    def close(self, *, reset: bool = False) -> None:
        self._stream.close()

    def _take_output(self) -> bytes:
        pieces, position = [], 0
        while len(self._buffer) - position >= _FRAME.size:
            source, length = _FRAME.unpack_from(self._buffer, position)
            if (end := position + _FRAME.size + length) > len(self._buffer):
                break
            if source == _STDERR:
                self.complaints = (self.complaints + self._buffer[end - length : end])[-_COMPLAINT_BYTES:]
            else:
                pieces.append(self._buffer[end - length : end])
            position = end
        del self._buffer[:position]
        return b"".join(pieces)


def socket_path(api: Any) -> str | None:
    return getattr(getattr(api, "_custom_adapter", None), "socket_path", None)


async def open_attachment(api: Any, path: str, body: object) -> Attachment:
    stream = await _connect(api)
    try:
        content = json.dumps(body).encode() if body else b""
        headers = {
            "Host": "engine",
            "Connection": "Upgrade",
            "Upgrade": "tcp",
            "Content-Type": "application/json",
        }
        headers["Content-Length"] = str(len(content))
        http = h11.Connection(h11.CLIENT)
        request = h11.Request(
            method="POST", target=f"/v{api.api_version}{path}", headers=list(headers.items())
        )
        await stream.send(
            b"".join(http.send(part) or b"" for part in (request, h11.Data(content), h11.EndOfMessage()))
        )
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await stream.receive())
        if getattr(event, "status_code", None) not in (101, 200):  # Podman 4 says 200
            raise EngineError(
                f"the engine refused to attach: {http.trailing_data[0].decode(errors='replace')}"
            )
        return Attachment(stream, http.trailing_data[0])
    except BaseException as error:
        stream.close()
        if isinstance(error, Broken | h11.ProtocolError):
            raise EngineError("the engine stopped answering: is it running?") from error
        raise


async def _connect(api: Any) -> ByteStream:
    try:
        if path := socket_path(api):
            return SocketStream((await trio.open_unix_socket(path)).socket)
        place = urlsplit(api.base_url)
        stream = SocketStream((await trio.open_tcp_stream(place.hostname, place.port)).socket)
        return await _secured(api, stream, place.hostname) if place.scheme == "https" else stream
    except (OSError, Broken) as error:
        raise EngineError(f"the engine stopped answering ({error}): is it running?") from None


async def _secured(api: Any, stream: ByteStream, host: str) -> ByteStream:
    """With the SDK's own TLS settings."""
    from keyless_gateway import TlsStream

    context = ssl.create_default_context(cafile=api.verify if isinstance(api.verify, str) else None)
    if not api.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Docker's own guide makes certificates that fail it
    if api.cert:
        context.load_cert_chain(*api.cert)
    try:
        await (secured := TlsStream(stream, context, server_name=host)).handshake()
    except BaseException:
        stream.close()
        raise
    return secured
