"""Replaces real values with their placeholders, in whole texts and in streams."""

from collections.abc import Sequence

from keyless_gateway.scrub.needle import Needle, resized


class Scrubber:
    def __init__(self, needles: Sequence[Needle] = ()) -> None:
        self.needles = needles

    @property
    def changes_length(self) -> bool:
        return any(needle.changes_length for needle in self.needles)

    def scrub(self, data: bytes, *, keep_length: bool = False) -> tuple[bytes, int]:
        """The clean text, and how many values were taken out."""
        clean, _, count = self.scrub_before(data, len(data), keep_length)
        return clean, count

    def scrub_before(self, data: bytes, cut: int, keep_length: bool) -> tuple[bytes, bytes, int]:
        """Scrub the values that begin before `cut`. Returns the clean part, the rest and a count."""
        found = [each for needle in self.needles for each in needle.find(data)]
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


class StreamScrubber:
    """With `keep_length`, a placeholder is padded to the length of the escaped form that it replaces."""

    def __init__(self, scrubber: Scrubber, *, keep_length: bool) -> None:
        self._scrubber = scrubber
        self._keep_length = keep_length
        self._held = b""
        self.count = 0

    def feed(self, data: bytes, *, ends_message: bool = False) -> bytes:
        data = self._held + data
        needles = () if ends_message else self._scrubber.needles
        cut = min((needle.undecided_from(data) for needle in needles), default=len(data))
        clean, self._held, count = self._scrubber.scrub_before(data, cut, self._keep_length)
        self.count += count
        return clean
