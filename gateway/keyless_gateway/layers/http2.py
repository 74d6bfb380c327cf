"""mitmproxy's HTTP/2 layers, with real flow control, graceful GOAWAY and nothing kept per finished stream."""

from contextlib import suppress
from typing import Any

import h2.events
from h2.errors import ErrorCodes
from hyperframe.frame import Frame, GoAwayFrame
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http
from mitmproxy.proxy.layers.http import _http2
from mitmproxy.proxy.layers.http._http_h2 import BufferedH2Connection

from keyless_gateway import limits
from keyless_gateway.layers.base import Malformed
from keyless_gateway.layers.messages import new_request, new_response
from keyless_policies.decide import deny
from keyless_policies.reasons import Reason


class _GoingAway(h2.events.Event):
    def __init__(self, last_stream_id: int) -> None:
        self.last_stream_id = last_stream_id


class _Connection(BufferedH2Connection):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # mitmproxy offers 2 GiB, which lets a fast peer fill our memory while the other side is slow.
        self.local_settings.initial_window_size = limits.STREAM_WINDOW_BYTES
        self.local_settings.max_concurrent_streams = limits.STREAMS_PER_CONNECTION
        self.local_settings.acknowledge()

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[h2.events.Event]]:
        # Servers retire connections this way while replies still stream. h2 would cut them all.
        if frame.error_code == ErrorCodes.NO_ERROR:
            return [], [_GoingAway(frame.last_stream_id)]
        return super()._receive_goaway_frame(frame)


class _Http2(_http2.Http2Connection):
    multiplexed = True
    _going_away = False

    def _limit_windows(self) -> None:
        push = self.h2_conn.local_settings.enable_push
        self.h2_conn = _Connection(self.h2_conf)
        self.h2_conn.local_settings.enable_push = push
        self.h2_conn.local_settings.acknowledge()

    def unparsed_bytes(self) -> int:
        return 0

    def has_room(self) -> bool:
        return False

    def is_backlogged(self, stream_id: int) -> bool:
        return bool(self.h2_conn.stream_buffers.get(self._wire_id(stream_id)))

    def acknowledge(self, stream_id: int, count: int) -> bytes:
        self.h2_conn.acknowledge_received_data(count, self._wire_id(stream_id))
        return self.h2_conn.data_to_send()

    def forget(self, stream_id: int, *, reset_code: int | None) -> bytes:
        wire_id = self._wire_id(stream_id)
        if reset_code is not None and not self.is_closed(wire_id):
            self.h2_conn.reset_stream(wire_id, reset_code)
        if self.is_closed(wire_id):
            self.h2_conn.stream_trailers.pop(wire_id, None)
        self.streams.pop(wire_id, None)
        return self.h2_conn.data_to_send()

    def handle_h2_event(self, event: h2.events.Event) -> CommandGenerator[bool]:
        if isinstance(event, _GoingAway):
            self._going_away = True
            if self.h2_conf.client_side:
                for wire_id in [each for each in self.streams if each > event.last_stream_id]:
                    yield http.ReceiveHttp(
                        self.ReceiveProtocolError(wire_id, "", http.ErrorCode.CONNECT_FAILED)
                    )
            return False
        if isinstance(event, h2.events.DataReceived) and event.stream_id in self.streams:
            # Only padding is acknowledged at once. The data is, when it has been passed on.
            event.flow_controlled_length -= len(event.data)
        return (yield from super().handle_h2_event(event))

    def _wire_id(self, stream_id: int) -> int:
        return stream_id


class Http2Server(_Http2, _http2.Http2Server):
    def __init__(self, context: Context) -> None:
        _http2.Http2Server.__init__(self, context)
        self._limit_windows()

    def handle_h2_event(self, event: h2.events.Event) -> CommandGenerator[bool]:
        if isinstance(event, h2.events.RequestReceived):
            with suppress(ValueError):  # mitmproxy says what is wrong
                parts = _http2.parse_h2_request_headers(event.headers)
                request = new_request(*parts[:6], b"HTTP/2.0", parts[6])
                self.streams[event.stream_id] = _http2.StreamState.HEADERS_RECEIVED
                yield http.ReceiveHttp(
                    http.RequestHeaders(event.stream_id, request, bool(event.stream_ended))
                )
                return False
        return (yield from super().handle_h2_event(event))

    def protocol_error(
        self, message: str, error_code: int = ErrorCodes.PROTOCOL_ERROR
    ) -> CommandGenerator[None]:
        yield from super().protocol_error(message, error_code)
        yield Malformed(deny(Reason.BAD_REQUEST, message[:200]))


class Http2Client(_Http2, _http2.Http2Client):
    def __init__(self, context: Context) -> None:
        _http2.Http2Client.__init__(self, context)
        self._limit_windows()

    def handle_h2_event(self, event: h2.events.Event) -> CommandGenerator[bool]:
        expecting = _http2.StreamState.EXPECTING_HEADERS
        if isinstance(event, h2.events.ResponseReceived) and self.streams.get(event.stream_id) is expecting:
            with suppress(ValueError):  # mitmproxy says what is wrong
                status, headers = _http2.parse_h2_response_headers(event.headers)
                response = new_response(b"HTTP/2.0", status, b"", headers)
                self.streams[event.stream_id] = _http2.StreamState.HEADERS_RECEIVED
                yield http.ReceiveHttp(
                    http.ResponseHeaders(event.stream_id, response, bool(event.stream_ended))
                )
                return False
        return (yield from super().handle_h2_event(event))

    def has_room(self) -> bool:
        # Past this, mitmproxy would queue whole request bodies in memory.
        most = self.provisional_max_concurrency or self.h2_conn.remote_settings.max_concurrent_streams
        return not self._going_away and self.h2_conn.open_outbound_streams < most

    def forget(self, stream_id: int, *, reset_code: int | None) -> bytes:
        if stream_id not in self.our_stream_id:  # its head was never sent
            return b""
        farewell = super().forget(stream_id, reset_code=reset_code)
        del self.their_stream_id[self.our_stream_id.pop(stream_id)]
        return farewell

    def _wire_id(self, stream_id: int) -> int:
        return self.our_stream_id[stream_id]
