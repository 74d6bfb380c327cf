"""Path patterns: `*` stays within one segment, `**` is any number of segments."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from keyless_policies.readings import AS_SENT, Reading, as_sent, read

MAX_PATTERN_LENGTH = 400


@dataclass(frozen=True)
class PathPattern:
    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        if not text.startswith("/"):
            raise ValueError(f"a path starts with a slash: write {'/' + text!r}")
        if "?" in text or "#" in text:
            raise ValueError(f"{text!r}: paths are matched without the query, so leave it out")
        pattern = as_sent(text)
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise ValueError(f"a path pattern has at most {MAX_PATTERN_LENGTH} characters")
        if "%2A" in pattern or "%252A" in pattern.upper():
            raise ValueError(f"{text!r}: an escaped star cannot be matched; use a plain `*`")
        for segment in pattern.split("/"):
            if segment in (".", ".."):
                raise ValueError(f"{text!r}: write the path without {segment!r}")
            if "**" in segment and segment != "**":
                raise ValueError(f"{text!r}: `**` must be a whole segment, as in '/repos/**'")
        return cls(pattern)

    def matches(self, path: str, reading: Reading = AS_SENT) -> bool:
        """Whether a path, already read in this way, matches the pattern read in the same way."""
        start, segments = _parts(self.text, reading)
        return path.startswith(start) and segments_match(segments, path.split("/"))

    def resembles(self, path: str, reading: Reading = AS_SENT) -> bool:
        """`matches`, ignoring letter case and a final slash as many routers do. For deny rules."""
        pattern, path = read(self.text, reading).lower().rstrip("/"), path.lower()
        return any(segments_match(pattern.split("/"), form.split("/")) for form in {path, path.rstrip("/")})

    def overlaps(self, other: "PathPattern") -> bool:
        return _overlap(tuple(self.text.split("/")), tuple(other.text.split("/")), "**")

    def covers(self, other: "PathPattern") -> bool:
        """True only if every path of the other pattern matches this one. May miss exotic cases."""
        if "**" not in other.text:
            return self.matches(other.text)
        return self == other or (self.text.endswith("/**") and self.matches(other.text.split("/**")[0]))


@lru_cache(maxsize=4096)
def _parts(pattern: str, reading: Reading) -> tuple[str, list[str]]:
    """The text that every match starts with, and the segments."""
    text = read(pattern, reading)
    return text.partition("*")[0].removesuffix("/"), text.split("/")


def segments_match(pattern: list[str], segments: list[str]) -> bool:
    # Retrying only from the latest `**` is enough, and leaves no input that takes exponential time.
    at = used = 0
    retry: tuple[int, int] | None = None
    while used < len(segments):
        if at < len(pattern) and pattern[at] == "**":
            at += 1
            if at == len(pattern):
                return True
            retry = (at, used + 1)
        elif at < len(pattern) and name_matches(pattern[at], segments[used]):
            at, used = at + 1, used + 1
        elif retry:
            at, used = retry
            retry = (at, used + 1)
        else:
            return False
    return all(part == "**" for part in pattern[at:])


def name_matches(pattern: str, segment: str) -> bool:
    if "*" not in pattern:
        return pattern == segment
    first, *middle, last = pattern.split("*")
    if not segment or not segment.startswith(first):
        return False
    position = len(first)
    for part in middle:
        position = segment.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return segment.endswith(last, position)


def _overlap(left: tuple[str, ...], right: tuple[str, ...], star: str) -> bool:
    """Whether two globs share a match. The same walk serves segments of a path and letters of a segment."""
    pending, seen = [(0, 0)], {(0, 0)}
    while pending:
        i, j = pending.pop()
        if (i, j) == (len(left), len(right)):
            return True
        one, other = left[i : i + 1], right[j : j + 1]
        moves = []
        if (star,) in (one, other):
            moves = [(i + len(one), j), (i, j + len(other))]
        elif one and other and (one == other or (star == "**" and _segments_overlap(*one, *other))):
            moves = [(i + 1, j + 1)]
        pending += [move for move in moves if move not in seen]
        seen.update(moves)
    return False


def _segments_overlap(one: str, other: str) -> bool:
    return bool(one and other) and _overlap(tuple(one), tuple(other), "*")
