"""Scrubs the frames that a WebSocket server sends."""

from collections.abc import Iterator
from typing import Any

from wsproto.extensions import Extension, PerMessageDeflate
from wsproto.frame_protocol import Frame, FrameProtocol, Opcode, ParseFailed, RsvBits

from keyless_gateway import limits
from keyless_gateway.scrub.codings import unscrubbable
from keyless_gateway.scrub.scrubber import Scrubber

# wsproto inflates all it is given at once, and deflate can expand a thousandfold.
_DEFLATED_STEP_BYTES = limits.KIB


class _Deflate(PerMessageDeflate):
    """After a ping between a message's fragments, wsproto forgets that the message is compressed."""

    _in_control_frame = False

    def frame_inbound_header(self, proto: Any, opcode: Opcode, rsv: RsvBits, payload_length: int) -> Any:
        self._in_control_frame = opcode.iscontrol()
        if self._in_control_frame:
            return RsvBits(False, False, False)
        return super().frame_inbound_header(proto, opcode, rsv, payload_length)

    def frame_inbound_payload_data(self, proto: Any, data: bytes) -> Any:
        return data if self._in_control_frame else super().frame_inbound_payload_data(proto, data)

    def frame_inbound_complete(self, proto: Any, fin: bool) -> Any:
        return None if self._in_control_frame else super().frame_inbound_complete(proto, fin)


class FrameScrubber:
    """Each message is collected, scrubbed and sent on as one plain frame, which RFC 7692 always permits."""

    def __init__(self, scrubber: Scrubber, negotiated_extensions: str) -> None:
        extensions = [_extension(text) for text in negotiated_extensions.split(",") if text.strip()]
        self._scrubber = scrubber
        self._step = _DEFLATED_STEP_BYTES if extensions else limits.READ_BYTES
        self._reader = FrameProtocol(client=True, extensions=extensions)
        self._writer = FrameProtocol(client=False, extensions=[])
        self._message = bytearray()
        self._closed = False
        self.count = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            for start in range(0, len(data), self._step):
                if not self._closed:
                    self._reader.receive_bytes(data[start : start + self._step])
                    yield from map(self._rewrite, self._reader.received_frames())
        except ParseFailed:
            raise unscrubbable("a WebSocket frame is malformed") from None

    def _rewrite(self, frame: Frame) -> bytes:
        payload: Any = frame.payload
        if frame.opcode is Opcode.CLOSE:
            self._closed = True
            return bytes(self._writer.close(payload[0], self._scrub(payload[1].encode()).decode()))
        if frame.opcode in (Opcode.PING, Opcode.PONG):
            write = self._writer.ping if frame.opcode is Opcode.PING else self._writer.pong
            return bytes(write(self._scrub(bytes(payload), keep_length=True)))
        is_text = frame.opcode is Opcode.TEXT
        self._message += payload.encode() if is_text else payload
        if len(self._message) > limits.MESSAGE_BYTES:
            raise unscrubbable(
                f"a WebSocket message is over the limit of {limits.MESSAGE_BYTES // limits.MIB} MiB"
            )
        if not frame.message_finished:
            return b""
        clean = self._scrub(bytes(self._message), keep_length=not is_text)
        self._message.clear()
        return bytes(self._writer.send_data(clean.decode() if is_text else clean))

    def _scrub(self, data: bytes, *, keep_length: bool = False) -> bytes:
        clean, count = self._scrubber.scrub(data, keep_length=keep_length)
        self.count += count
        return clean


def _extension(text: str) -> Extension:
    if text.split(";")[0].strip() != PerMessageDeflate.name:
        raise unscrubbable("it uses a WebSocket extension other than permessage-deflate")
    extension = _Deflate()
    extension.finalize(text)
    return extension
