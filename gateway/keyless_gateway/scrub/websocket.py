"""Turns WebSocket frames into whole messages that can be changed, and back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from wsproto.extensions import Extension, PerMessageDeflate
from wsproto.frame_protocol import Frame, FrameProtocol, Opcode, ParseFailed, RsvBits

from keyless_gateway import limits
from keyless_gateway.scrub.codings import unscrubbable

# wsproto inflates all it is given at once, and deflate can expand a thousandfold.
_DEFLATED_STEP_BYTES = limits.KIB


class Message(NamedTuple):
    opcode: Opcode
    data: bytes
    code: int | None = None  # of a close

    @property
    def is_text(self) -> bool:
        return self.opcode in (Opcode.TEXT, Opcode.CLOSE)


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


class Frames:
    """One direction of a WebSocket. Each message is collected, and sent on as one plain frame.

    RFC 7692 always permits that, even where compression was agreed.
    """

    def __init__(self, negotiated_extensions: str, *, from_server: bool) -> None:
        extensions = [_extension(text) for text in negotiated_extensions.split(",") if text.strip()]
        self._step = _DEFLATED_STEP_BYTES if extensions else limits.READ_BYTES
        self._reader = FrameProtocol(client=from_server, extensions=extensions)
        self._writer = FrameProtocol(client=not from_server, extensions=[])
        self._message = bytearray()
        self.is_closed = False

    @property
    def held(self) -> int:
        return len(self._message)

    def read(self, data: bytes) -> Iterator[Message | None]:
        """Yields None after each bounded piece of work that completes no message."""
        try:
            for start in range(0, len(data), self._step):
                if not self.is_closed:
                    self._reader.receive_bytes(data[start : start + self._step])
                    yield from map(self._collect, self._reader.received_frames())
        except ParseFailed:
            raise unscrubbable("a WebSocket frame is malformed") from None

    def write(self, message: Message) -> bytes:
        opcode, data, code = message
        if opcode is Opcode.CLOSE:
            return bytes(self._writer.close(code, data.decode()))
        if opcode in (Opcode.PING, Opcode.PONG):
            return bytes((self._writer.ping if opcode is Opcode.PING else self._writer.pong)(data))
        return bytes(self._writer.send_data(data.decode() if opcode is Opcode.TEXT else data))

    def _collect(self, frame: Frame) -> Message | None:
        payload: Any = frame.payload
        if frame.opcode is Opcode.CLOSE:
            self.is_closed = True
            return Message(frame.opcode, payload[1].encode(), payload[0])
        if frame.opcode.iscontrol():
            return Message(frame.opcode, bytes(payload))
        self._message += payload.encode() if frame.opcode is Opcode.TEXT else payload
        if len(self._message) > limits.MESSAGE_BYTES:
            raise unscrubbable(
                f"a WebSocket message is over the limit of {limits.MESSAGE_BYTES // limits.MIB} MiB"
            )
        if not frame.message_finished:
            return None
        data, self._message = bytes(self._message), bytearray()
        return Message(frame.opcode, data)


def _extension(text: str) -> Extension:
    if text.split(";")[0].strip() != PerMessageDeflate.name:
        raise unscrubbable("it uses a WebSocket extension other than permessage-deflate")
    extension = _Deflate()
    try:
        extension.finalize(text)
    except (ValueError, IndexError):
        raise unscrubbable("its WebSocket compression has settings that are not valid") from None
    return extension
