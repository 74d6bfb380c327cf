"""Either end of an HTTP connection, under a test's full control."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import h11
import trio

from tests.support.pki import HOST


@dataclass
class Message:
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    trailers: dict = field(default_factory=dict)
    status: int | None = None
    method: str | None = None
    target: str | None = None
    complete: bool = False
    stream_id: int | None = None

    @property
    def reason(self):
        return self.headers.get("x-keyless-reason")

    @property
    def error(self):
        return json.loads(self.body)["error"]["message"]


def _text(fields):
    return {bytes(name).decode(): bytes(value).decode() for name, value in fields}


class Raw:
    def __init__(self, stream):
        self.stream = stream
        self.received = b""
        self.was_reset = False

    async def send(self, data):
        await self.stream.send_all(data)

    async def receive(self):
        try:
            data = bytes(await self.stream.receive_some(65536))
        except trio.BrokenResourceError:
            data, self.was_reset = b"", True
        self.received += data
        return data

    async def until(self, marker):
        while marker not in self.received:
            assert await self.receive(), f"closed before {marker!r}: {self.received[-500:]!r}"
        return self.received

    async def until_closed(self):
        while await self.receive():
            pass
        return self.received


class Http1(Raw):
    """Writes bytes as given, and reads with h11, which is strict."""

    def __init__(self, stream, host=HOST):
        super().__init__(stream)
        self.host = host
        self._unparsed = b""

    async def request(self, method="GET", target="/", headers=None, body=b""):
        headers = {"Host": self.host, **({"Content-Length": len(body)} if body else {}), **(headers or {})}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        await self.send(f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode() + body)
        return await self.response(method)

    async def response(self, method="GET"):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
        parser.send(h11.EndOfMessage())
        return await self._read(parser)

    async def next_request(self):
        return await self._read(h11.Connection(h11.SERVER))

    async def respond(self, body=b"ok", headers=None, status="200 OK"):
        lines = "".join(f"{k}: {v}\r\n" for k, v in {"Content-Length": len(body), **(headers or {})}.items())
        await self.send(f"HTTP/1.1 {status}\r\n{lines}\r\n".encode() + body)

    async def _read(self, parser):
        message = Message()
        if self._unparsed:
            parser.receive_data(self._unparsed)
        while True:
            try:
                event = parser.next_event()
            except h11.RemoteProtocolError:
                return message
            if event is h11.NEED_DATA:
                parser.receive_data(await self.receive())
            elif isinstance(event, h11.Response):
                message.status, message.headers = event.status_code, _text(event.headers)
            elif isinstance(event, h11.Request):
                message.method, message.target = event.method.decode(), event.target.decode()
                message.headers = _text(event.headers)
            elif isinstance(event, h11.Data):
                message.body += event.data
            elif isinstance(event, h11.EndOfMessage):
                message.trailers, message.complete = _text(event.headers), not self.was_reset
                self._unparsed = parser.trailing_data[0]
                return message
            elif isinstance(event, h11.ConnectionClosed):
                return message


class Http2(Raw):
    def __init__(self, stream, *, client, host=HOST):
        super().__init__(stream)
        self.host = host
        config = h2.config.H2Configuration(
            client, validate_outbound_headers=False, normalize_outbound_headers=False
        )
        self.h2 = h2.connection.H2Connection(config)
        self.h2.initiate_connection()
        self.messages = defaultdict(Message)
        self.resets = {}
        self.unanswered = []
        self.stalled = set()  # streams whose data is never acknowledged
        self.closed = False

    async def flush(self):
        await self.send(self.h2.data_to_send())

    async def pump(self, done):
        await self.flush()
        while not done() and not self.closed:
            data = await self.receive()
            self.received, self.closed = b"", not data
            for event in self.h2.receive_data(data):
                self._handle(event)
            if not self.closed:
                await self.flush()

    def start(self, method="GET", target="/", headers=None, *, end=True):
        stream_id = self.h2.get_next_available_stream_id()
        fields = {":method": method, ":scheme": "https", ":authority": self.host, ":path": target}
        self.h2.send_headers(stream_id, list({**fields, **(headers or {})}.items()), end_stream=end)
        return stream_id

    async def request(self, method="GET", target="/", headers=None, body=b""):
        stream_id = self.start(method, target, headers, end=not body)
        if body:
            await self.send_body(stream_id, body)
        return await self.finished(stream_id)

    async def send_body(self, stream_id, body, *, end=True):
        body = memoryview(body)
        while body:
            await self.pump(lambda: self.h2.local_flow_control_window(stream_id) > 0)
            count = min(self.h2.local_flow_control_window(stream_id), self.h2.max_outbound_frame_size)
            self.h2.send_data(stream_id, bytes(body[:count]))
            body = body[count:]
        if end:
            self.h2.end_stream(stream_id)
        await self.flush()

    async def finished(self, stream_id):
        await self.pump(lambda: self.messages[stream_id].complete or stream_id in self.resets)
        return self.messages[stream_id]

    async def next_head(self):
        await self.pump(lambda: self.unanswered)
        return self.messages[self.unanswered.pop(0)] if self.unanswered else Message()

    async def next_request(self):
        head = await self.next_head()
        return await self.finished(head.stream_id) if head.stream_id else head

    async def respond(self, request, body=b"ok", headers=None, *, end=True):
        self.h2.send_headers(request.stream_id, [(":status", "200"), *(headers or {}).items()])
        await self.send_body(request.stream_id, body, end=end)

    def _handle(self, event):
        if isinstance(event, h2.events.ConnectionTerminated):
            self.closed = True
        if not getattr(event, "stream_id", None):
            return
        message = self.messages[event.stream_id]
        message.stream_id = event.stream_id
        if isinstance(event, h2.events.RequestReceived):
            message.headers = _text(event.headers)
            message.method, message.target = message.headers[":method"], message.headers[":path"]
            self.unanswered.append(event.stream_id)
        elif isinstance(event, h2.events.ResponseReceived):
            message.headers = _text(event.headers)
            message.status = int(message.headers[":status"])
        elif isinstance(event, h2.events.DataReceived):
            message.body += event.data
            if event.stream_id not in self.stalled:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif event.flow_controlled_length:
                self.h2.increment_flow_control_window(event.flow_controlled_length)
        elif isinstance(event, h2.events.TrailersReceived):
            message.trailers = _text(event.headers)
        elif isinstance(event, h2.events.StreamEnded):
            message.complete = True
        elif isinstance(event, h2.events.StreamReset):
            self.resets[event.stream_id] = event.error_code
