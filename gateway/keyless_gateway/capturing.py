"""Keeps heads and bodies as they were on the sandbox's side, where placeholders stand for real values."""

import base64
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keyless_gateway import limits
from keyless_gateway.errors import Refusal
from keyless_gateway.scrub.codings import coding_named
from keyless_gateway.secrets.redactor import Redactor

if TYPE_CHECKING:
    from mitmproxy.http import Headers, Request, Response

_PIECE_BYTES = 100  # what keeping one costs, beside its data
_LONGEST_CLOSE = 131
_STEP_BYTES = 16 * 1024
_MOST_SECONDS = 0.05  # for decoding one body, on the loop that all sandboxes share


class Captures:
    """One run's file, with a line of JSON for each exchange. Its row holds the line's place and digest."""

    def __init__(self, path: Path, most_bytes: int, redactor: Redactor) -> None:
        self.redactor = redactor
        self.held = 0
        self._path = path
        self._most_bytes = most_bytes

    def add(self, exchange: dict[str, Any]) -> dict[str, object] | None:
        """None if the file or its disk is full."""
        line = json.dumps(exchange, separators=(",", ":")).encode() + b"\n"
        with suppress(OSError):
            with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                start = file.tell()
                if 0 < self._most_bytes < start + len(line):
                    return None
                file.write(line)
            return {"at": start, "bytes": len(line), "sha256": hashlib.sha256(line).hexdigest()}
        return None


class Tap:
    """One exchange. A host that is not scrubbed could still send a real value, so all is decompressed and searched."""

    def __init__(self, captures: Captures, request: "Request") -> None:
        self._captures = captures
        self._request = request.copy()
        self._response: Response | None = None
        self._pieces: list[tuple[bool, float, bytes]] = []
        self._sizes = {True: 0, False: 0}
        self._cut = set[bool]()

    def is_cut(self, *, from_client: bool) -> bool:
        return from_client in self._cut

    def take_response(self, head: "Response") -> None:
        self._response = head

    def take(self, data: bytes, *, from_client: bool) -> None:
        room = min(
            limits.CAPTURED_BODY_BYTES - self._sizes[from_client],
            limits.CAPTURING_BYTES - self._captures.held,
        )
        if room > 0 and from_client not in self._cut:
            self._pieces.append((from_client, time.time(), kept := bytes(data[:room])))
            self._sizes[from_client] += len(kept) + _PIECE_BYTES
            self._captures.held += len(kept) + _PIECE_BYTES
        if len(data) > room:
            self._cut.add(from_client)

    def keep(self, sent_all: bool, got_all: bool) -> dict[str, object] | None:
        """What its row is to say."""
        self._captures.held -= sum(self._sizes.values())
        request, response, messages = self._request, self._response, None
        if response and response.status_code == 101:
            messages, self._pieces, sent_all, got_all = list(self._messages(response.headers)), [], True, True
        start = {"method": self._text(request.data.method), "target": self._text(request.data.path)}
        return self._captures.add(
            {
                "request": {**start, **self._message(request, True, sent_all)},
                "response": response
                and {"status": response.status_code, **self._message(response, False, got_all)},
                "messages": messages,
            }
        )

    def _message(self, head: "Request | Response", from_client: bool, is_whole: bool) -> dict[str, object]:
        body, is_whole = bytearray(), is_whole and from_client not in self._cut
        deadline = time.thread_time() + _MOST_SECONDS
        try:
            for piece in _decoded(
                head.headers, (data for side, _, data in self._pieces if side == from_client)
            ):
                body += piece
                if len(body) > limits.CAPTURED_BODY_BYTES or time.thread_time() > deadline:
                    is_whole = False
                    break
        except Refusal:
            is_whole = False
            if from_client:  # what it sent is the sandbox's own, whatever its headers say
                body = bytearray().join(data for side, _, data in self._pieces if side)
        headers = [[self._text(name), self._text(value)] for name, value in head.headers.fields]
        return {
            "version": head.http_version,
            "headers": headers,
            "body": self._body(body, is_whole),
            "whole": is_whole,
        }

    def _messages(self, headers: "Headers") -> Iterator[dict[str, object]]:
        from keyless_gateway.scrub.websocket import Frames  # it brings wsproto

        room, deadline = 2 * limits.CAPTURED_BODY_BYTES, time.thread_time() + 4 * _MOST_SECONDS
        try:
            frames = {
                side: Frames(headers.get("sec-websocket-extensions", ""), from_server=not side)
                for side in (True, False)
            }
            for from_client, moment, data in self._pieces:
                is_closed = frames[from_client].is_closed
                for message in frames[from_client].read(data):
                    room -= len(message.data) + _PIECE_BYTES if message else 0
                    if room < 0 or time.thread_time() > deadline:
                        return self._cut.update(frames)
                    if message and not message.opcode.iscontrol():
                        body = self._body(message.data, True)
                        yield {"sent": from_client, "time": moment, "opcode": message.opcode, "body": body}
                    is_closed |= bool(
                        message and message.opcode.name == "CLOSE" and len(data) > _LONGEST_CLOSE
                    )
                if is_closed:  # more may have followed
                    self._cut.add(from_client)
        except Refusal:
            self._cut.update((True, False))

    def _text(self, text: bytes) -> str:
        return self._captures.redactor.content(text).decode("latin-1")

    def _body(self, body: bytes | bytearray, is_whole: bool) -> str:
        """One that is cut also loses an end that could be the start of a real value."""
        return base64.b64encode(
            self._captures.redactor.finder().feed(bytes(body), ends_message=is_whole)
        ).decode()


def _decoded(headers: "Headers", pieces: Iterable[bytes]) -> Iterator[bytes]:
    coding = coding_named(headers.get("content-encoding", ""))
    for data in pieces:
        for start in range(0, len(data), _STEP_BYTES):
            piece = data[start : start + _STEP_BYTES]
            yield from coding.decode(piece) if coding else (piece,)
            yield b""
