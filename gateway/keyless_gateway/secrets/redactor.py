"""Keeps real values out of what the host itself puts in a sandbox or a log."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from keyless_gateway.scrub.needle import Needle
from keyless_gateway.scrub.scrubber import Scrubber, StreamScrubber


class Redactor:
    """`scrub: false` does not apply here. Any thread may use it."""

    def __init__(self) -> None:
        self.scrubber = Scrubber()
        # By real path, each file that a secret was ever read from, with the values that it gave.
        self.sources: Mapping[Path, Sequence[Needle]] = {}

    @property
    def has_values(self) -> bool:
        return bool(self.scrubber.needles)

    def fingerprint(self, salt: bytes) -> str:
        """It tells one set of values from another, and is slow to guess from."""
        digests = b"".join(sorted(needle.digest for needle in self.scrubber.needles))
        return hashlib.scrypt(digests, salt=salt, n=2**12, r=8, p=1, dklen=16).hex()

    def finder(self) -> StreamScrubber:
        return StreamScrubber(self.scrubber, keep_length=True)

    def secrets_in(self, chunks: Iterable[bytes]) -> list[str]:
        """The names of those whose values the text holds, in any form that is scrubbed."""
        stream = self.finder()
        for chunk in chunks:
            stream.feed(chunk)
        stream.feed(b"", ends_message=True)
        return sorted(stream.secrets)

    def text(self, text: str) -> str:
        return self.scrubber.scrub(text.encode(errors="surrogateescape"))[0].decode(errors="backslashreplace")

    def content(self, content: bytes) -> bytes:
        """In anything but text, a length may be written down where we cannot see it."""
        return self.scrubber.scrub(content, keep_length=b"\0" in content)[0]

    def stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """It keeps the length."""
        stream = self.finder()
        yield from map(stream.feed, chunks)
        yield stream.feed(b"", ends_message=True)

    def source(self, path: Path, content: bytes) -> bytes | None:
        """None unless every value that was read from this file is found, and none is left."""
        needles = self.sources[path]
        if not all(needle.find(content) for needle in needles):
            return None
        clean = self.content(content)
        return None if any(needle.stands_in(clean) for needle in needles) else clean
