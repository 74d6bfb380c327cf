"""Replaces real values with their placeholders, in whole texts and in streams."""

import re
from bisect import bisect_right, insort
from collections.abc import Iterable

from keyless_gateway.scrub.needle import Found, Needle, Shape, resized

# Anchors are made of these characters. Looking only at long runs of them makes the cost of a search nearly
# independent of the number of secrets, and the runs do not depend on any secret.
_RUN = b"a" * 12
_MASK = bytes(_RUN[0] if re.fullmatch(rb"[A-Za-z0-9._-]", bytes([byte])) else 0 for byte in range(256))
_MOST_RUNS = 64
_MOST_LISTED = 64
_WORD_BYTES = 8


class _Needles:
    """It only grows, so another thread may search meanwhile."""

    def __init__(self) -> None:
        self.all: list[Needle] = []
        self.shapes: dict[object, Shape] = {}
        self.changes_length = False
        self._listed: list[Needle] = []
        self._long_anchors: list[bytes] = []
        self._short_anchors: list[bytes] = []
        # Issued tokens can be thousands. Wherever an anchor stands, one of its words is aligned in the text.
        self._by_word: dict[int, list[Needle]] = {}

    def add(self, needle: Needle) -> None:
        self.all.append(needle)
        self.changes_length |= needle.changes_length
        shape = needle.shape
        if shape.length > self.shapes.get(shape[:-1], shape._replace(length=0)).length:
            self.shapes = {**self.shapes, shape[:-1]: shape}
        if len(self._listed) >= _MOST_LISTED and min(map(len, needle.anchors)) >= 2 * _WORD_BYTES - 1:
            for anchor in needle.anchors:
                for back in range(_WORD_BYTES):
                    word = _words(anchor[-_WORD_BYTES - back :])[0]
                    self._by_word.setdefault(word, []).append(needle)
            return
        self._listed.append(needle)
        for anchor in needle.anchors:
            insort(self._long_anchors if len(anchor) >= len(_RUN) else self._short_anchors, anchor, key=len)

    def suspects(self, data: bytes) -> list[Needle]:
        """Those that the data may hold."""
        words = self._by_word.keys() & _words(data) if self._by_word else ()
        indexed = dict.fromkeys(needle for word in words for needle in self._by_word[word])
        return [*(self._listed if self._may_hold_a_listed(data) else ()), *indexed]

    def _may_hold_a_listed(self, data: bytes) -> bool:
        anchors = self._long_anchors[:]
        if len(self._listed) <= 2:  # looking for runs would cost more than it saves
            return any(map(data.__contains__, anchors + self._short_anchors))
        if runs := _long_runs(data):
            fitting = anchors[: bisect_right(anchors, max(map(len, runs)), key=len)]
            if any(map(b" ".join(runs).__contains__, fitting)):
                return True
        return any(map(data.__contains__, self._short_anchors))


class Scrubber:
    def __init__(self, needles: Iterable[Needle] = ()) -> None:
        self.search_for(needles)

    def search_for(self, needles: Iterable[Needle]) -> None:
        """In place of all others."""
        collected = _Needles()
        for needle in needles:
            collected.add(needle)
        self._needles = collected

    def add(self, needle: Needle) -> None:
        self._needles.add(needle)

    @property
    def needles(self) -> list[Needle]:
        return self._needles.all

    @property
    def changes_length(self) -> bool:
        return self._needles.changes_length

    def undecided_from(self, data: bytes) -> int:
        return min((shape.undecided_from(data) for shape in self._needles.shapes.values()), default=len(data))

    def scrub(self, data: bytes, *, keep_length: bool = False) -> tuple[bytes, int]:
        """The clean text, and how many values were taken out."""
        clean, _, taken = self.scrub_before(data, len(data), keep_length)
        return clean, len(taken)

    def scrub_before(self, data: bytes, cut: int, keep_length: bool) -> tuple[bytes, bytes, list[Found]]:
        """Scrub the values that begin before `cut`. Returns the clean part, the rest and those values."""
        if not (found := [each for needle in self._needles.suspects(data) for each in needle.find(data)]):
            return data[:cut], data[cut:], []
        pieces, position, taken = [], 0, []
        for each in sorted(found, key=lambda each: (each.start, -each.end)):
            start, end, replacement, _ = each
            if start >= cut or end <= position:
                continue
            if start < position:  # it overlaps the previous one, so only its end is still to be covered
                start, replacement = position, replacement[position - end :]
            pieces += [
                data[position:start],
                resized(replacement, end - start) if keep_length else replacement,
            ]
            position = end
            taken.append(each)
        cut = max(cut, position)
        return b"".join([*pieces, data[position:cut]]), data[cut:], taken


def _words(data: bytes) -> "memoryview[int]":
    return memoryview(data)[: len(data) - len(data) % _WORD_BYTES].cast("Q")


def _long_runs(data: bytes) -> list[bytes]:
    """Past the first few, the rest of the data counts as one."""
    masked, runs, end = data.translate(_MASK) + b"\0", list[bytes](), 0
    while (start := masked.find(_RUN, end)) >= 0:
        end = masked.find(0, start) if len(runs) < _MOST_RUNS else len(data)
        runs.append(data[start:end])
    return runs


class StreamScrubber:
    """With `keep_length`, a placeholder is padded to the length of the escaped form that it replaces."""

    def __init__(self, scrubber: Scrubber, *, keep_length: bool) -> None:
        self._scrubber = scrubber
        self._keep_length = keep_length
        self.held = b""
        self.count = 0
        self.secrets: set[str] = set()  # whose values were taken out

    def feed(self, data: bytes, *, ends_message: bool = False) -> bytes:
        if not (data := self.held + data):
            return b""
        cut = len(data) if ends_message else self._scrubber.undecided_from(data)
        clean, self.held, taken = self._scrubber.scrub_before(data, cut, self._keep_length)
        if taken:
            self.count += len(taken)
            self.secrets.update(each.secret for each in taken)
        return clean
