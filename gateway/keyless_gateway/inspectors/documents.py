"""Finds the JSON documents in a response as it streams: each event of a stream, or the whole of any other."""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from keyless_gateway import limits

type Change = Callable[[Any], Any]  # it returns the same document, another, or None to drop an event

_EVENT_END = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_DATA = re.compile(rb"(?:^|(?<=[\r\n]))data: ?([^\r\n]*)(?:\r\n|[\r\n]|\Z)")
_AMAZON_PRELUDE, _AMAZON_CHECKSUM = 12, 4


class Documents:
    """Only one that holds the hint is parsed. One that is too long to hold passes as it is."""

    def __init__(self, content_type: str, hint: re.Pattern[bytes], change: Change) -> None:
        self.held = bytearray()
        self._hint = hint
        self._change = change
        self._searched = 0
        kind = content_type.lower()
        self._next = (
            self._next_event
            if "event-stream" in kind
            else self._next_frame
            if "eventstream" in kind
            else None
        )

    def feed(self, piece: bytes) -> bytes:
        self.held += piece
        done = b"".join(iter(self._next, None)) if self._next else b""
        if len(self.held) > limits.MESSAGE_BYTES:
            done, self.held, self._searched = done + self.held, bytearray(), 0
        return done

    def finish(self) -> bytes:
        rest, self.held = bytes(self.held), bytearray()
        return self._event(rest) if self._next else self._changed(rest) or rest

    def _next_event(self) -> bytes | None:
        if not (end := _EVENT_END.search(self.held, self._searched)):
            self._searched = max(len(self.held) - 3, 0)
            return None
        event, self._searched = bytes(self.held[: end.end()]), 0
        del self.held[: len(event)]
        return self._event(event)

    def _event(self, event: bytes) -> bytes:
        if not self._hint.search(event):
            return event
        changed = self._changed(data := b"\n".join(_DATA.findall(event)))
        if changed is data:
            return event
        others = _DATA.sub(b"", event).strip(b"\r\n")
        return b"%bdata: %b\n\n" % (others + b"\n" * bool(others), changed) if changed else b""

    def _next_frame(self) -> bytes | None:
        """Amazon's, which are only read."""
        length = int.from_bytes(self.held[:4])
        if len(self.held) < max(length, _AMAZON_PRELUDE) or length < _AMAZON_PRELUDE:
            return None
        frame = bytes(self.held[:length])
        del self.held[:length]
        payload = frame[_AMAZON_PRELUDE + int.from_bytes(frame[4:8]) : -_AMAZON_CHECKSUM]
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            payload = base64.b64decode(json.loads(payload)["bytes"])
        self._changed(payload)
        return frame

    def _changed(self, text: bytes) -> bytes:
        try:
            document = json.loads(text) if self._hint.search(text) else None
        except (ValueError, RecursionError):
            document = text.decode(errors="replace")
        if document is None or (changed := self._change(document)) is document:
            return text
        return b"" if changed is None else json.dumps(changed, separators=(",", ":")).encode()
