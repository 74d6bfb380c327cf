"""The forms in which one real value can come back, and what replaces each."""

import base64
import re
import string
from typing import NamedTuple

_BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_SEXTETS = {**{byte: index for index, byte in enumerate(_BASE64)}, ord("-"): 62, ord("_"): 63}
_NEVER_ESCAPED = re.compile(rb"[A-Za-z0-9._-]*")
_TOKEN_BYTES = _BASE64 + b"._~=%\\:-"
_LINE_BYTES = bytes(range(0x20, 0x100))
_LONGEST_ESCAPE = len(r"\u0000")


class Found(NamedTuple):
    start: int
    end: int
    replacement: bytes


class Shape(NamedTuple):
    """What is held back may depend on these three and nothing else, or a stall would spell out the value."""

    alphabet: bytes
    openings: tuple[bytes, ...]
    window: int

    def undecided_from(self, data: bytes) -> int:
        """The first position at which a form of such a value could begin and not yet have ended."""
        tail = data[-self.window :]
        run = tail[len(tail.rstrip(self.alphabet)) :]
        if run and self.openings:
            run = run[min(_first_opening(run, opening) for opening in self.openings) :]
        return len(data) - len(run)


class Needle:
    def __init__(self, value: bytes, placeholder: bytes, prefix: bytes = b"") -> None:
        public = _leading_plain(prefix) if value.startswith(prefix) else b""
        self._placeholder = placeholder
        self._anchor = max(_NEVER_ESCAPED.findall(value), key=len)
        self._text = re.compile(b"".join(map(_spellings, value.decode())))
        stand_in = resized(placeholder, len(value))
        self._encoded = [_Base64Form(value, stand_in, offset, len(public) > 1) for offset in range(3)]
        self.changes_length = self._anchor != value or len(placeholder) != len(value)

        self.anchors = (
            self._anchor,
            *(form.anchor for form in self._encoded),
        )  # every form holds one of these
        self.shape = Shape(
            _LINE_BYTES if value.strip(_TOKEN_BYTES) else _TOKEN_BYTES,
            (public, *(_core(public, offset) for offset in range(3))) if len(public) > 1 else (),
            _LONGEST_ESCAPE * len(value),
        )

    def __repr__(self) -> str:
        return "<Needle>"

    def find(self, data: bytes) -> list[Found]:
        found = []
        if self._anchor in data:
            found += [Found(*match.span(), self._placeholder) for match in self._text.finditer(data)]
        for form in self._encoded:
            if form.anchor in data:
                found += [form.replace(data, *match.span()) for match in form.pattern.finditer(data)]
        return found


def resized(text: bytes, length: int) -> bytes:
    return text.ljust(length, b"x")[:length]


class _Base64Form:
    """The value inside longer base64, starting `offset` bytes into a group of three.

    The characters at each edge mix bits of the value with bits of its neighbours, so only the core is
    searched for. The edges are then mended bit by bit, and the result decodes to the placeholder.
    """

    def __init__(self, value: bytes, stand_in: bytes, offset: int, starts_in_public: bool) -> None:
        core = _core(value, offset)
        self.anchor = max(re.split(rb"[+/]", core), key=len)
        self.pattern = re.compile(core.replace(b"+", b"[+-]").replace(b"/", b"[/_]"))
        self._core = _core(stand_in, offset)
        left_bits = 0 if starts_in_public else -8 * offset % 6
        right_bits = 8 * (offset + len(value)) % 6
        self._left = ((1 << left_bits) - 1, stand_in[0] >> (8 - left_bits))
        self._right = (0x3F << (6 - right_bits) & 0x3F, stand_in[-1] << (6 - right_bits) & 0x3F)

    def replace(self, data: bytes, start: int, end: int) -> Found:
        left = _mended(data[max(start - 1, 0) : start], *self._left)
        right = _mended(data[end : end + 1], *self._right)
        return Found(start - len(left), end + len(right), left + self._core + right)


def _mended(edge: bytes, mask: int, bits: int) -> bytes:
    if not (mask and edge and edge[0] in _SEXTETS):
        return b""
    return bytes([_BASE64[_SEXTETS[edge[0]] & ~mask | bits]])


def _core(value: bytes, offset: int) -> bytes:
    """The base64 characters that depend on the value alone."""
    return base64.b64encode(bytes(offset) + value)[-(-8 * offset // 6) : 8 * (offset + len(value)) // 6]


def _leading_plain(text: bytes) -> bytes:
    return bytes(_NEVER_ESCAPED.findall(text)[0])


def _spellings(character: str) -> bytes:
    """A pattern for one character: raw, percent-encoded or JSON-escaped. Encoders differ on each."""
    raw = character.encode()
    if _NEVER_ESCAPED.fullmatch(raw):
        return re.escape(raw)
    percent = "".join(f"%{byte:02x}" for byte in raw)
    unicode = "".join(rf"\\u{unit}" for unit in character.encode("utf-16-be").hex(" ", 2).split())
    others = {"/": b"\\/", " ": b"+", '"': b'\\"', "\\": b"\\\\"}
    forms = [f"(?i:{percent}|{unicode})".encode(), *map(re.escape, (others.get(character, raw), raw))]
    return b"(?:" + b"|".join(dict.fromkeys(forms)) + b")"


def _first_opening(run: bytes, opening: bytes) -> int:
    """Where the opening first stands in the run, whole or cut off by the run's end."""
    if (position := run.find(opening)) >= 0:
        return position
    starts = range(max(len(run) - len(opening) + 1, 0), len(run))
    return next((start for start in starts if opening.startswith(run[start:])), len(run))
