"""The forms in which one real value can come back, and what replaces each."""

import base64
import hashlib
import re
import string
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from keyless_gateway import limits

_BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_NEVER_ESCAPED = re.compile(rb"[A-Za-z0-9._-]*")
_TOKEN_BYTES = _BASE64 + b"._~=%\\:-"
# A stall shows which of these a value draws on, and no more of it.
_CHARACTER_CLASSES = (b"!#$&*?@^", b"(),;|", b"\"'<>[]`{}", b" ", bytes(range(0x7F, 0x100)))
_ENTITY = re.compile(rb"&#?\w{1,7};|&#?\w{0,7}\Z")
_NAMED_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
_LONGEST_ESCAPE = len(r"\u0000")
_ANCHOR_BYTES = 32
_WORD_CHARACTER = re.compile(rb"[A-Za-z0-9]")
_ORDINARY = re.compile(rb"[A-Z]?[a-z_-]+|[A-Z_-]+|[0-9]+")
_USER_IN_A_URL = re.compile(rb"://[^/:@\s]*:\Z")


class Found(NamedTuple):
    start: int
    end: int
    replacement: bytes
    secret: str = ""


class Shape(NamedTuple):
    """What is held back may depend on these and nothing else, or a stall would spell out the value."""

    alphabet: bytes
    openings: tuple[bytes, ...]
    length: int

    def undecided_from(self, data: bytes) -> int:
        """The first position at which a form of such a value could begin and not yet have ended."""
        unescaped = 4 * self.length // 3 + 4  # in base64, with its edges
        tail = data[-_LONGEST_ESCAPE * unescaped :]
        if b"&" in tail:
            tail = _ENTITY.sub(lambda entity: b"%" * len(entity[0]), tail)
        run = tail[len(tail.rstrip(self.alphabet)) :]
        if b"%" not in run and b"\\" not in run:
            run = run[-unescaped:]
        if run and self.openings:
            run = run[min(_first_opening(run, opening) for opening in self.openings) :]
        return len(data) - len(run)


class Needle:
    """Its patterns are compiled only once an anchor is seen, which for most values is never."""

    def __init__(self, value: bytes, placeholder: bytes, prefix: bytes = b"", secret: str = "") -> None:
        public = _leading_plain(prefix) if value.startswith(prefix) else b""
        plain = max(_NEVER_ESCAPED.findall(value), key=len)
        self.placeholder = placeholder
        self.secret = secret
        self.digest = hashlib.sha256(value).digest()
        self._value = value
        self._starts_in_public = len(public) > 1
        self.changes_length = plain != value or len(placeholder) != len(value)
        encoded = (max(re.split(rb"[+/]", _core(value, offset)), key=len) for offset in range(3))
        self.anchors = tuple(each[-_ANCHOR_BYTES:] for each in (plain, *encoded))  # every form holds one
        self.shape = Shape(
            _TOKEN_BYTES + b"".join(each for each in _CHARACTER_CLASSES if not set(each).isdisjoint(value)),
            (public, *(_core(public, offset) for offset in range(3))) if self._starts_in_public else (),
            len(value),
        )

    def __repr__(self) -> str:
        return "<Needle>"

    def find(self, data: bytes) -> list[Found]:
        found = [Found(*span, self.placeholder, self.secret) for span in self._spans(data)]
        for offset, anchor in enumerate(self.anchors[1:]):
            if anchor in data:
                form = self._encoded[offset]
                found += [
                    Found(*form.replace(data, *each.span()), self.secret)
                    for each in form.pattern.finditer(data)
                ]
        return found

    def stands_in(self, data: bytes) -> bool:
        """Even where `find` would take it for ordinary text."""
        return bool(self._text.search(data))

    def _spans(self, data: bytes) -> list[tuple[int, int]]:
        return [match.span() for match in self._text.finditer(data)] if self.anchors[0] in data else []

    @cached_property
    def _text(self) -> re.Pattern[bytes]:
        return re.compile(b"".join(map(_spellings, self._value.decode())))

    @cached_property
    def _encoded(self) -> "list[_Base64Form]":
        stand_in = resized(self.placeholder, len(self._value))
        return [_Base64Form(self._value, stand_in, offset, self._starts_in_public) for offset in range(3)]


class ShortNeedle(Needle):
    """For files. A short value counts as a whole word, and an ordinary one only where a password would stand."""

    def __init__(self, value: bytes, placeholder: bytes, labels: Sequence[str], secret: str) -> None:
        super().__init__(value, placeholder, secret=secret)
        self._label = None
        if len(value) < limits.MIN_DISTINCT_SECRET_BYTES or _ORDINARY.fullmatch(value):
            names = "|".join(map(re.escape, labels))
            self._label = re.compile(rf"""(?:{names})["']?[ \t]*[=:][ \t]*["']?\Z""".encode(), re.IGNORECASE)
            self.anchors = self.anchors[:1]

    def stands_in(self, data: bytes) -> bool:
        return bool(self._spans(data)) if self._label else super().stands_in(data)

    def _spans(self, data: bytes) -> list[tuple[int, int]]:
        def is_the_value(start: int, end: int) -> bool:
            before, after = data[max(start - 200, 0) : start], data[end : end + 1]
            is_in_a_url = after == b"@" and _USER_IN_A_URL.search(before)
            if self._label and not (is_in_a_url or self._label.search(before)):
                return False
            return not _WORD_CHARACTER.search(before[-1:] + after)

        return [span for span in super()._spans(data) if is_the_value(*span)]


def resized(text: bytes, length: int) -> bytes:
    return text.ljust(length, b"x")[:length]


class _Base64Form:
    """The value inside longer base64, starting `offset` bytes into a group of three.

    The characters at each edge mix bits of the value with bits of its neighbours, so only the core is
    searched for. The edges are then mended bit by bit, and the result decodes to the placeholder.
    """

    def __init__(self, value: bytes, stand_in: bytes, offset: int, starts_in_public: bool) -> None:
        core = _core(value, offset)
        self.pattern = re.compile(re.sub(rb"[+/]", lambda sign: _PLUS if sign[0] == b"+" else _SLASH, core))
        self._core = _core(stand_in, offset)
        left_bits = 0 if starts_in_public else -8 * offset % 6
        right_bits = 8 * (offset + len(value)) % 6
        self._left = ((1 << left_bits) - 1, stand_in[0] >> (8 - left_bits))
        self._right = (0x3F << (6 - right_bits) & 0x3F, stand_in[-1] << (6 - right_bits) & 0x3F)

    def replace(self, data: bytes, start: int, end: int) -> tuple[int, int, bytes]:
        left = re.search(_EDGE + rb"\Z", data[max(start - _LONGEST_ESCAPE, 0) : start])
        before, first = _mended(left, *self._left)
        after, last = _mended(re.match(_EDGE, data[end : end + _LONGEST_ESCAPE]), *self._right)
        return start - before, end + after, first + self._core + last


def _mended(edge: re.Match[bytes] | None, mask: int, bits: int) -> tuple[int, bytes]:
    """The length of what is replaced, and its replacement."""
    if not (mask and edge):
        return 0, b""
    sextet = 62 if edge[1] else 63 if edge[2] else _BASE64.index(edge[0])
    return len(edge[0]), bytes([_BASE64[sextet & ~mask | bits]])


def _core(value: bytes, offset: int) -> bytes:
    """The base64 characters that depend on the value alone."""
    return base64.b64encode(bytes(offset) + value)[-(-8 * offset // 6) : 8 * (offset + len(value)) // 6]


def _leading_plain(text: bytes) -> bytes:
    return bytes(_NEVER_ESCAPED.findall(text)[0])


def _spellings(character: str) -> bytes:
    """A pattern for one character: raw, or escaped for a URL, JSON or XML. Encoders differ on each."""
    raw = character.encode()
    if _NEVER_ESCAPED.fullmatch(raw):
        return re.escape(raw)
    percent = "".join(f"%{byte:02x}" for byte in raw)
    unicode = "".join(rf"\\u{unit}" for unit in character.encode("utf-16-be").hex(" ", 2).split())
    others = {"/": b"\\/", " ": b"+", '"': b'\\"', "\\": b"\\\\"}
    number = ord(character)
    entity = "|".join(filter(None, [f"#{number}|#{number:03}|#x{number:x}", _NAMED_ENTITIES.get(character)]))
    forms = [
        f"(?i:{percent}|{unicode}|&(?:{entity});)".encode(),
        *map(re.escape, (others.get(character, raw), raw)),
    ]
    return b"(?:" + b"|".join(dict.fromkeys(forms)) + b")"


_PLUS, _SLASH = b"(?:%b|-)" % _spellings("+"), b"(?:%b|_)" % _spellings("/")
_EDGE = b"(?:(%b)|(%b)|[A-Za-z0-9])" % (_PLUS, _SLASH)


def _first_opening(run: bytes, opening: bytes) -> int:
    """Where the opening first stands in the run, whole or cut off by the run's end."""
    if (position := run.find(opening)) >= 0:
        return position
    starts = range(max(len(run) - len(opening) + 1, 0), len(run))
    return next((start for start in starts if opening.startswith(run[start:])), len(run))
