"""One request and its response on one connection, as calls that wait."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import trio
from mitmproxy.http import Headers, Request, Response
from mitmproxy.proxy.layers import http

from keyless_gateway.capturing import Tap
from keyless_gateway.errors import Broken
from keyless_gateway.layers.messages import new_response

if TYPE_CHECKING:
    from keyless_gateway.http.peer import Peer

_EVENT_BYTES = 16 * 1024  # with more, it is better to go on working while the writer sends
_FAILURES = {
    http.ErrorCode.RESPONSE_VALIDATION_FAILED: "its response is not valid HTTP",
    http.ErrorCode.CANCEL: "the stream was cancelled",
    http.ErrorCode.HTTP_1_1_REQUIRED: "it requires HTTP/1.1",
}


def is_unframed(response: Response) -> bool:
    headers = response.headers
    return "content-length" not in headers and "chunked" not in headers.get("transfer-encoding", "").lower()


class Channel:
    request: Request

    def __init__(self, peer: "Peer", stream_id: int) -> None:
        self.peer = peer
        self.id = stream_id
        self.has_body = True  # of the message that comes in
        self.trailers: Headers | None = None
        self.received_all = self.sent_head = self.sent_all = False
        self.switched = self.ends_by_closing = False
        self.failure: str | None = None
        self.on_failure: Callable[[], None] | None = None
        self.tap: Tap | None = None  # only on the sandbox's side
        self._response: Response | None = None
        self._sends_response = self._asked = False
        self._body = bytearray()
        self._arrival = trio.lowlevel.ParkingLot()

    @property
    def unread(self) -> int:
        return len(self._body)

    @property
    def has_response(self) -> bool:
        return self._response is not None

    @property
    def complete(self) -> bool:
        return self.received_all and self.sent_all

    def deliver(self, event: http.HttpEvent) -> None:
        match event:
            case http.RequestData() | http.ResponseData():
                self._body += event.data
                if self.tap:
                    self.tap.take(event.data, from_client=True)
            case http.RequestEndOfMessage() | http.ResponseEndOfMessage():
                self.received_all = True
            case http.RequestHeaders():
                self.request, self.has_body, self._sends_response = event.request, not event.end_stream, True
            case http.ResponseHeaders():
                self._response, self.has_body = event.response, not event.end_stream
            case http.RequestTrailers() | http.ResponseTrailers():
                self.trailers = event.trailers
            case http.RequestProtocolError() | http.ResponseProtocolError():
                # The event's own message quotes the peer, which may be echoing a real value.
                self.fail(_FAILURES.get(event.code, "the connection closed"))
        self._arrival.unpark_all()

    def fail(self, why: str) -> None:
        if self.failure is None and not self.complete:
            self.failure = why
            self._arrival.unpark_all()
            if self.on_failure:
                self.on_failure()

    async def response(self) -> Response:
        while self._response is None:
            await self._more()
        return self._response

    async def read(self) -> bytes:
        """The next part of the body, or nothing at its end. Only reading lets the peer send more."""
        while not self._body and not self.received_all:
            await self._more()
        return self._take()

    async def read_all(self, most: int, hold: Callable[[int], None]) -> bytes | None:
        """The whole body, or None if it has over `most` bytes."""
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > most:
                return None
            hold(len(body))
        return bytes(body)

    def ask_for_body(self) -> None:
        request = self.request
        if (
            not self._asked
            and request.headers.get("expect", "").lower() == "100-continue"
            and not request.is_http10
        ):
            self.send_head(new_response(b"HTTP/1.1", 100, b"Continue", Headers()), has_body=True)
        self._asked = True

    def send_head(self, head: Request | Response, *, has_body: bool) -> None:
        if isinstance(head, Request):
            self._send(http.RequestHeaders(self.id, head, not has_body))
        else:
            self._send(http.ResponseHeaders(self.id, head, not has_body))
            if self.tap:
                self.tap.take_response(head)
            self.ends_by_closing = not self.peer.layer.multiplexed and is_unframed(head)
        self.sent_head = head.status_code != 100 if isinstance(head, Response) else True

    async def writable(self) -> None:
        peer = self.peer
        while not self.failure and (peer.congested or peer.layer.is_backlogged(self.id)):
            await peer.progress.park()

    async def write(self, data: bytes) -> None:
        if data:
            await self.writable()
            self.write_now(data)
            if self._sends_response and len(data) < _EVENT_BYTES:
                await self.peer.flush()

    def write_now(self, data: bytes) -> None:
        """However much is already waiting."""
        self._send((http.ResponseData if self._sends_response else http.RequestData)(self.id, data))
        if self.tap:
            self.tap.take(data, from_client=False)

    def finish(self, trailers: Headers | None = None) -> None:
        if trailers:
            trailers.fields = tuple((self._field_name(name), value) for name, value in trailers.fields)
            self._send(
                (http.ResponseTrailers if self._sends_response else http.RequestTrailers)(self.id, trailers)
            )
        self._send((http.ResponseEndOfMessage if self._sends_response else http.RequestEndOfMessage)(self.id))

    def switch_protocols(self) -> None:
        """After a 101, the same channel carries raw bytes until one side closes."""
        if not self.sent_all:
            self.received_all = False
            self.finish()
        self.sent_all, self.switched = False, True

    def release(self, reset_code: int) -> None:
        """Let go of the stream. If it is unfinished, the peer learns that."""
        peer = self.peer
        self._take()
        del peer.channels[self.id]
        if peer.layer.multiplexed:
            if not peer.closing:
                peer.queue(peer.layer.forget(self.id, reset_code=None if self.complete else reset_code))
        elif not self.complete:
            peer.close()

    def _field_name(self, name: bytes) -> bytes:
        return name.lower() if self.peer.layer.multiplexed else name

    def _take(self) -> bytes:
        data, self._body = bytes(self._body), bytearray()
        if data and not self.peer.closing:
            self.peer.queue(self.peer.layer.acknowledge(self.id, len(data)))
            self.peer.progress.unpark_all()
        return data

    async def _more(self) -> None:
        if self.failure:
            raise Broken(self.failure)
        await self._arrival.park()

    def _send(self, event: http.HttpEvent) -> None:
        if self.failure or self.peer.closing or not self.peer.writable:
            raise Broken(self.failure or "the connection closed")
        self.sent_all |= isinstance(event, http.RequestEndOfMessage | http.ResponseEndOfMessage)
        self.peer.feed(event)
        self.peer.progress.unpark_all()
