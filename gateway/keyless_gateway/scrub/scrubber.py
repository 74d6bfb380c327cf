"""Replaces real values with their placeholders, in whole texts and in streams."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence

from keyless_gateway.scrub.needle import Needle, resized

# Anchors are made of these characters. Looking only at long runs of them makes the cost of a search nearly
# independent of the number of secrets, and the runs do not depend on any secret.
_RUN = b"a" * 12
_MASK = bytes(_RUN[0] if re.fullmatch(rb"[A-Za-z0-9._-]", bytes([byte])) else 0 for byte in range(256))
_MOST_RUNS = 64


class Scrubber:
    def __init__(self, needles: Sequence[Needle] = ()) -> None:
        self.search_for(needles)

    def search_for(self, needles: Sequence[Needle]) -> None:
        self.needles = needles
        self.changes_length = any(needle.changes_length for needle in needles)
        anchors = [anchor for needle in needles for anchor in needle.anchors]
        shortest = (
            len(_RUN) if len(needles) > 2 else math.inf
        )  # for fewer, looking for runs costs more than it saves
        self._long_anchors = sorted((anchor for anchor in anchors if len(anchor) >= shortest), key=len)
        self._short_anchors = [anchor for anchor in anchors if len(anchor) < shortest]
        widest = {
            shape[:2]: shape
            for shape in sorted((needle.shape for needle in needles), key=lambda each: each.window)
        }
        self.shapes = list(widest.values())

    def scrub(self, data: bytes, *, keep_length: bool = False) -> tuple[bytes, int]:
        """The clean text, and how many values were taken out."""
        clean, _, count = self.scrub_before(data, len(data), keep_length)
        return clean, count

    def scrub_before(self, data: bytes, cut: int, keep_length: bool) -> tuple[bytes, bytes, int]:
        """Scrub the values that begin before `cut`. Returns the clean part, the rest and a count."""
        found = (
            [each for needle in self.needles for each in needle.find(data)]
            if self._may_hold_one(data)
            else []
        )
        if not found:
            return data[:cut], data[cut:], 0
        pieces, position = [], 0
        for start, end, replacement in sorted(found, key=lambda each: (each.start, -each.end)):
            if start >= cut or end <= position:
                continue
            if start < position:  # it overlaps the previous one, so only its end is still to be covered
                start, replacement = position, replacement[position - end :]
            pieces += [
                data[position:start],
                resized(replacement, end - start) if keep_length else replacement,
            ]
            position = end
        cut = max(cut, position)
        return b"".join([*pieces, data[position:cut]]), data[cut:], len(pieces) // 2

    def _may_hold_one(self, data: bytes) -> bool:
        if self._long_anchors and (runs := _long_runs(data)):
            fitting = self._long_anchors[: bisect_right(self._long_anchors, max(map(len, runs)), key=len)]
            if max(map(b" ".join(runs).find, fitting), default=-1) >= 0:
                return True
        return max(map(data.find, self._short_anchors), default=-1) >= 0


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
        self._held = b""
        self.count = 0

    def feed(self, data: bytes, *, ends_message: bool = False) -> bytes:
        if not (data := self._held + data):
            return b""
        shapes = () if ends_message else self._scrubber.shapes
        cut = min((shape.undecided_from(data) for shape in shapes), default=len(data))
        clean, self._held, count = self._scrubber.scrub_before(data, cut, self._keep_length)
        self.count += count
        return clean
