"""Scrubs one HTTP response, and keeps its framing true."""

import re
from collections.abc import Iterator

from mitmproxy.http import Headers, Response

from keyless_gateway.scrub import grpc
from keyless_gateway.scrub.codings import Coding, coding_named, unscrubbable
from keyless_gateway.scrub.scrubber import Scrubber, StreamScrubber

_TEXT = re.compile(r"^text/|json|xml|javascript|yaml|x-www-form-urlencoded")
_CHECKSUMS = (b"content-md5", b"content-digest", b"repr-digest", b"digest", b"x-amz-checksum-")


def drop_checksums(headers: Headers) -> None:
    headers.fields = tuple(field for field in headers.fields if not field[0].lower().startswith(_CHECKSUMS))


class ResponseScrubber:
    def __init__(self, scrubber: Scrubber, response: Response, *, has_body: bool) -> None:
        """Rewrites the response's head. If its length is no longer known, Content-Length is gone."""
        self._scrubber = scrubber
        self._count = 0
        self._coding: Coding | None = None
        self._messages: grpc.Messages | None = None
        self._started = False
        headers = response.headers
        response.data.reason = self._scrub(response.data.reason)
        self.scrub_fields(headers)
        content_type = headers.get("content-type", "").lower()
        # In anything but text, a length may be written down where we cannot see it.
        resizable = scrubber.changes_length and response.status_code != 206 and _TEXT.search(content_type)
        if "x-amz-request-id" in headers:  # S3's clients rely on the length
            resizable = False
        self._body = StreamScrubber(scrubber, keep_length=not resizable)
        if not has_body:
            return
        if headers.get("transfer-encoding", "chunked").lower() not in ("chunked", "identity"):
            raise unscrubbable("it uses a transfer coding other than chunked")
        self._coding = coding_named(headers.get("content-encoding", ""))
        if self._coding and response.status_code == 206:
            raise unscrubbable("it is a range of a compressed body")
        encoding = headers.get("grpc-encoding") or headers.get("connect-content-encoding", "")
        if grpc.is_framed(content_type):
            self._messages = grpc.Messages(encoding)
            self._body = StreamScrubber(scrubber, keep_length=True)
        if self._coding or encoding:
            drop_checksums(headers)
        if self._coding or encoding or resizable:
            headers.pop("content-length", None)

    @property
    def count(self) -> int:
        return self._count + self._body.count

    @property
    def held(self) -> int:
        return self._messages.held if self._messages else 0

    def scrub_fields(self, headers: Headers) -> None:
        joined = b"\n".join(part for field in headers.fields for part in field)
        if (clean := self._scrub(joined)) != joined:
            parts = clean.split(b"\n")
            headers.fields = tuple(zip(parts[::2], parts[1::2], strict=True))

    def feed(self, data: bytes, *, is_last: bool = False) -> Iterator[bytes]:
        """The clean bytes, in pieces of bounded size. A piece may be empty."""
        self._started = True
        for plain in self._coding.decode(data) if self._coding else (data,):
            for piece, ends_message in (
                self._messages.feed(plain) if self._messages else ((plain, is_last and not self._coding),)
            ):
                clean = self._body.feed(piece, ends_message=ends_message)
                yield self._coding.encode(clean) if self._coding and clean else clean

    def finish(self) -> bytes:
        if (self._coding and not self._coding.complete) or (
            self._messages and not self._messages.between_messages
        ):
            raise unscrubbable("its body ends too early")
        clean = self._body.feed(b"", ends_message=True)
        return self._coding.encode(clean, last=True) if self._coding and self._started else clean

    def _scrub(self, text: bytes) -> bytes:
        clean, count = self._scrubber.scrub(text)
        self._count += count
        return clean
