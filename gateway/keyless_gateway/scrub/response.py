"""Scrubs one HTTP response, and keeps its framing true."""

import re
from collections.abc import Iterator

from mitmproxy.http import Headers, Response

from keyless_gateway.scrub import grpc
from keyless_gateway.scrub.codings import Coding, coding_named, unscrubbable
from keyless_gateway.scrub.scrubber import Scrubber, StreamScrubber
from keyless_gateway.scrub.stored import StoredBody

_TEXT = re.compile(r"^text/|json|\bxml\b|javascript|yaml|x-www-form-urlencoded|charset=(?!binary)")
_CHECKSUMS = (
    *(b"content-md5", b"content-digest", b"repr-digest", b"digest"),
    *(b"x-amz-checksum-", b"x-amz-crc32", b"x-goog-hash", b"x-ms-content-crc64"),
)
_OBJECT_STORES = ("x-amz-request-id", "x-goog-stored-content-encoding", "x-ms-blob-type")


def drop_checksums(headers: Headers) -> None:
    headers.fields = tuple(field for field in headers.fields if not field[0].lower().startswith(_CHECKSUMS))


class ResponseScrubber:
    def __init__(self, scrubber: Scrubber, response: Response, *, has_body: bool) -> None:
        """Rewrites the response's head. If its length is no longer known, Content-Length is gone."""
        self._scrubber = scrubber
        self._count = 0
        response.data.reason = self._scrub(response.data.reason)
        self.scrub_fields(response.headers)
        self._body = _body_for(scrubber, response) if has_body else StoredBody(scrubber, None, is_whole=True)

    @property
    def count(self) -> int:
        return self._count + self._body.count

    @property
    def held(self) -> int:
        return self._body.held

    def scrub_fields(self, headers: Headers) -> None:
        joined = b"\n".join(part for field in headers.fields for part in field)
        if (clean := self._scrub(joined)) != joined:
            parts = clean.split(b"\n")
            headers.fields = tuple(zip(parts[::2], parts[1::2], strict=True))

    def feed(self, data: bytes, *, is_last: bool = False) -> Iterator[bytes]:
        """The clean bytes, in pieces of bounded size. A piece may be empty."""
        return self._body.feed(data, is_last=is_last)

    def finish(self) -> bytes:
        return self._body.finish()

    def _scrub(self, text: bytes) -> bytes:
        clean, count = self._scrubber.scrub(text)
        self._count += count
        return clean


class _RewrittenBody:
    def __init__(self, stream: StreamScrubber, coding: Coding | None, messages: grpc.Messages | None) -> None:
        self._stream = stream
        self._coding = coding
        self._messages = messages
        self._started = False

    @property
    def count(self) -> int:
        return self._stream.count

    @property
    def held(self) -> int:
        return self._messages.held if self._messages else 0

    def feed(self, data: bytes, *, is_last: bool) -> Iterator[bytes]:
        self._started = True
        for plain in self._coding.decode(data) if self._coding else (data,):
            for piece, ends_message in (
                self._messages.feed(plain) if self._messages else ((plain, is_last and not self._coding),)
            ):
                clean = self._stream.feed(piece, ends_message=ends_message)
                yield self._coding.encode(clean) if self._coding and clean else clean

    def finish(self) -> bytes:
        if (self._coding and not self._coding.complete) or (
            self._messages and not self._messages.between_messages
        ):
            raise unscrubbable("its body ends too early")
        clean = self._stream.feed(b"", ends_message=True)
        return self._coding.encode(clean, last=True) if self._coding and self._started else clean


def _body_for(scrubber: Scrubber, response: Response) -> StoredBody | _RewrittenBody:
    headers, is_range = response.headers, response.status_code == 206
    if headers.get("transfer-encoding", "chunked").lower() not in ("chunked", "identity"):
        raise unscrubbable("it uses a transfer coding other than chunked")
    content_type = headers.get("content-type", "").lower()
    coding = coding_named(headers.get("content-encoding", ""))
    is_text, is_framed = bool(_TEXT.search(content_type)), grpc.is_framed(content_type)
    # A store's clients rely on the length, and check what they get against what was stored.
    is_from_store = any(name in headers for name in _OBJECT_STORES)
    if not is_framed and ((content_type and not is_text) or (coding and is_from_store)):
        # Only a range from the start can be decompressed. Like any slice, another can hide a value.
        is_readable = not is_range or headers.get("content-range", "").startswith("bytes 0-")
        return StoredBody(scrubber, coding if is_readable else None, is_whole=not is_range)
    if coding and is_range:
        raise unscrubbable("it is a range of a compressed body")
    encoding = headers.get("grpc-encoding") or headers.get("connect-content-encoding", "")
    resizable = scrubber.changes_length and is_text and not (is_range or is_from_store or is_framed)
    if coding or encoding:
        drop_checksums(headers)
    headers.pop("x-amz-crc32", None)  # clients would retry for as long as the text holds a value
    if coding or encoding or resizable:
        headers.pop("content-length", None)
    messages = grpc.Messages(encoding) if is_framed else None
    return _RewrittenBody(StreamScrubber(scrubber, keep_length=not resizable), coding, messages)
