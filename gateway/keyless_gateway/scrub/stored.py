"""Passes a body on exactly as it was sent, or not at all. A changed archive would be a wrong one."""

from collections import deque
from collections.abc import Iterator

from keyless_gateway.errors import refusal
from keyless_gateway.scrub.codings import Coding, unscrubbable
from keyless_gateway.scrub.scrubber import Scrubber, StreamScrubber
from keyless_policies.reasons import Reason


class StoredBody:
    """No byte goes on before all that it could be decompressed to is known to hold no part of a value."""

    def __init__(self, scrubber: Scrubber, coding: Coding | None, *, is_whole: bool) -> None:
        self._coding = coding
        self._is_whole = is_whole
        self._raw = StreamScrubber(scrubber, keep_length=True)
        self._plain = StreamScrubber(scrubber, keep_length=True)
        self._inflated = 0
        self._waiting: deque[tuple[bytes, int]] = deque()  # each with how much must be cleared before it
        self.held = 0

    @property
    def count(self) -> int:
        return self._raw.count + self._plain.count

    def feed(self, data: bytes, *, is_last: bool) -> Iterator[bytes]:
        """A piece may be empty."""
        if not (coding := self._coding):
            yield self._checked(self._raw, data, is_last)
            return
        for plain in coding.decode(data):
            self._checked(self._plain, plain, False)
            self._inflated += len(plain)
            yield b""
        lags = coding.lags and not coding.complete
        self._waiting.append((self._checked(self._raw, data, is_last), self._inflated + lags))
        self.held += len(self._waiting[-1][0])
        cleared = self._inflated - len(self._plain.held)
        while self._waiting and self._waiting[0][1] <= cleared:
            self.held -= len(piece := self._waiting.popleft()[0])
            yield piece

    def finish(self) -> bytes:
        if self._coding and self._is_whole and not self._coding.complete:
            raise unscrubbable("its body ends too early")
        self._checked(self._plain, b"", True)
        return b"".join([*(piece for piece, _ in self._waiting), self._checked(self._raw, b"", True)])

    def _checked(self, stream: StreamScrubber, data: bytes, is_last: bool) -> bytes:
        clean = stream.feed(data, ends_message=is_last)
        if stream.count:
            names = ", ".join(sorted(stream.secrets)) or "a secret"
            message = (
                f"The response holds the real value of {names}, and is of a kind that cannot be changed."
            )
            raise refusal(Reason.UNSCRUBBABLE, message)
        return clean
