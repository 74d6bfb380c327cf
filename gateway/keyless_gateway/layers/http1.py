"""mitmproxy's HTTP/1 layers, with bounded heads, trailers, strict body framing and no error pages."""

from typing import Any

import h11
from h11._receivebuffer import ReceiveBuffer
from mitmproxy.http import Headers, Message
from mitmproxy.net.http import http1
from mitmproxy.net.http.http1 import read
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.proxy import events
from mitmproxy.proxy.commands import CloseConnection, SendData
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http
from mitmproxy.proxy.layers.http import _http1

from keyless_gateway import limits
from keyless_gateway.layers.base import Malformed
from keyless_gateway.layers.messages import new_request, new_response
from keyless_policies.decide import deny
from keyless_policies.reasons import Reason

_UNTIL_CLOSED = -1


class _HeadTooLarge(ValueError):
    pass


class _TrailerKeeper:
    """Takes trailers off h11's events, as mitmproxy raises NotImplementedError on seeing any."""

    def __init__(self, size: int | None) -> None:
        self._reader = _http1.make_body_reader(size)
        self.read_eof = self._reader.read_eof
        self.trailers: Headers | None = None

    def __call__(self, buffer: ReceiveBuffer) -> object:
        event = self._reader(buffer)
        if event is None and len(buffer) > limits.HEAD_BYTES:
            raise h11.RemoteProtocolError("a chunk's size line or trailers are too long")
        if isinstance(event, h11.EndOfMessage) and event.headers:
            self.trailers = Headers(event.headers.raw_items())
            return h11.EndOfMessage()
        return event


class _Http1(_http1.Http1Connection):
    multiplexed = False
    body_reader: Any
    ReceiveTrailers: type[http.RequestTrailers | http.ResponseTrailers]
    _unsent: int | None = 0  # None for a chunked body
    _outgoing_trailers = b""

    def unparsed_bytes(self) -> int:
        return len(self.buf)

    def has_room(self) -> bool:
        return self.stream_id is None

    def is_backlogged(self, stream_id: int) -> bool:
        return False

    def acknowledge(self, stream_id: int, count: int) -> bytes:
        return b""

    def forget(self, stream_id: int, *, reset_code: int | None) -> bytes:
        return b""

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        reader = self.body_reader
        for command in super().read_body(event):
            if reader.trailers and isinstance(command, http.ReceiveHttp):
                yield http.ReceiveHttp(self.ReceiveTrailers(command.event.stream_id, reader.trailers))
                reader.trailers = None
            yield command

    def _take_head(self) -> list[bytes] | None:
        while True:
            before = len(self.buf)
            lines = self.buf.maybe_extract_lines()
            if before - (0 if lines is None else len(self.buf)) > limits.HEAD_BYTES:
                raise _HeadTooLarge
            if lines != []:
                return None if lines is None else list(map(bytes, lines))

    def _read_body_of_size(self, size: int | None, event: events.Event) -> CommandGenerator[None]:
        self.body_reader = _TrailerKeeper(size)
        self.state = self.read_body
        yield from self.state(event)

    def _send_body(self, event: http.HttpEvent) -> CommandGenerator[None]:
        """Sends exactly the body that the head announced, or closes the connection.

        After a body that is too short, the next request and its real key would be read as the rest of it.
        """
        chunked = self._unsent is None
        if isinstance(event, http.RequestData | http.ResponseData):
            if self._unsent is not None and self._unsent != _UNTIL_CLOSED and self.state != self.passthrough:
                if len(event.data) > self._unsent:
                    yield CloseConnection(self.conn)
                    return
                self._unsent -= len(event.data)
            if event.data:  # an empty chunk would end the body
                yield SendData(
                    self.conn, b"%x\r\n%b\r\n" % (len(event.data), event.data) if chunked else event.data
                )
        elif isinstance(event, http.RequestTrailers | http.ResponseTrailers):
            self._outgoing_trailers = bytes(event.trailers)
        elif self._unsent is not None and self._unsent > 0:
            yield CloseConnection(self.conn)
        else:
            if chunked:
                yield SendData(self.conn, b"0\r\n%b\r\n" % self._outgoing_trailers)
            self._outgoing_trailers = b""
            is_request = isinstance(event, http.RequestEndOfMessage)
            yield from self.mark_done(request=is_request, response=not is_request)


class Http1Server(_Http1, _http1.Http1Server):
    ReceiveTrailers = http.RequestTrailers
    stream_id: int

    def send(self, event: http.HttpEvent) -> CommandGenerator[None]:
        if isinstance(event, http.ResponseHeaders):
            assert self.request
            self._unsent = http1.expected_http_body_size(self.request, event.response)
            yield from _http1.Http1Server.send(self, event)
        else:
            yield from self._send_body(event)

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        if isinstance(event, events.ConnectionClosed):
            yield CloseConnection(self.conn)
            return
        try:
            if not (lines := self._take_head()):
                return
            self.request = new_request(*read._read_request_line(lines[0]), read._read_headers(lines[1:]))
            validate_headers(self.request)
            size = http1.expected_http_body_size(self.request)
        except _HeadTooLarge:
            limit = limits.HEAD_BYTES // limits.KIB
            yield Malformed(
                deny(
                    Reason.LIMIT_REACHED,
                    f"The request's headers are over the limit of {limit} KiB.",
                    status=431,
                )
            )
        except ValueError as error:
            yield Malformed(deny(Reason.BAD_REQUEST, f"The request is not valid HTTP/1: {str(error)[:200]}"))
        else:
            yield http.ReceiveHttp(http.RequestHeaders(self.stream_id, self.request, size == 0))
            yield from self._read_body_of_size(size, event)


class Http1Client(_Http1, _http1.Http1Client):
    ReceiveTrailers = http.ResponseTrailers

    def send(self, event: http.HttpEvent) -> CommandGenerator[None]:
        if isinstance(event, http.RequestHeaders):
            self._unsent = http1.expected_http_body_size(event.request)
            yield from _http1.Http1Client.send(self, event)
        else:
            yield from self._send_body(event)

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        if isinstance(event, events.ConnectionClosed) or not self.request or self.stream_id is None:
            yield CloseConnection(self.conn)
            return
        try:
            while True:
                if not (lines := self._take_head()):
                    return
                response = new_response(*read._read_response_line(lines[0]), read._read_headers(lines[1:]))
                # mitmproxy takes a 103 as final, and the real response then answers the next request.
                if response.status_code == 101 or response.status_code >= 200:
                    break
            _unfold(response)
            validate_headers(response)
            size = http1.expected_http_body_size(self.request, response)
        except ValueError:
            code = http.ErrorCode.RESPONSE_VALIDATION_FAILED
            yield http.ReceiveHttp(http.ResponseProtocolError(self.stream_id, "", code))
            yield CloseConnection(self.conn)
            return
        # A copy, because whether this connection can be used again must not depend on what we change.
        fields = Headers(response.headers.fields)
        self.response = new_response(response.data.http_version, response.status_code, b"", fields)
        yield http.ReceiveHttp(http.ResponseHeaders(self.stream_id, response, size == 0))
        if response.status_code == 101:  # the stream goes on, so no end is announced
            yield from self.mark_done(response=True)
        else:
            yield from self._read_body_of_size(size, event)

    def mark_done(self, *, request: bool = False, response: bool = False) -> CommandGenerator[None]:
        yield from super().mark_done(request=request, response=response)
        if self.response_done and not self.request_done:
            self.state = self.wait


def _unfold(message: Message) -> None:
    message.headers.fields = tuple(
        (name, value.replace(b"\r\n", b"")) for name, value in message.headers.fields
    )
