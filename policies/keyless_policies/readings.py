"""The ways in which servers read a request's path.

Servers disagree on whether `/a/%2e%2e/b`, `/a//b` or `/a;x/b` is under `/a`. A rule holds only if it
gives the same answer for each of them.
"""

import re
from collections.abc import Callable, Iterable
from itertools import product
from urllib.parse import quote, unquote

type Step = Callable[[str], str]
type Reading = tuple[Step, ...]

AS_SENT: Reading = ()

_ESCAPE = re.compile(r"%[0-9a-fA-F]{2}")
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))
_UNUSUAL = re.compile(r"[%;\\#]|//|/\.\.?(?:/|$)")


def as_sent(path: str) -> str:
    """The path without its query, in ASCII, with the one spelling of each escape that all servers share."""
    escaped = quote(path.partition("?")[0], safe=_PRINTABLE, errors="surrogateescape")
    return _ESCAPE.sub(lambda match: match[0].upper(), escaped)


def read(path: str, reading: Reading) -> str:
    for step in reading:
        path = step(path)
    return path


def readings_of(path: str, patterns: Iterable[str] = ()) -> dict[Reading, str]:
    """Each reading that changes the path or one of the patterns, with what it makes of the path."""
    texts = (path, *filter(_UNUSUAL.search, patterns))
    if not any(map(_UNUSUAL.search, texts)):
        return {AS_SENT: path}
    found: dict[tuple[str, ...], Reading] = {texts: AS_SENT}
    for steps in _STAGES:
        for (texts, reading), step in product(list(found.items()), steps):
            found.setdefault(tuple(map(step, texts)), (*reading, step))
    return {reading: texts[0] for texts, reading in found.items()}


def _decode(path: str) -> str:
    return unquote(path, encoding="latin-1")


def _decode_twice(path: str) -> str:
    return _decode(_decode(path))


def _decode_but_slashes(path: str) -> str:
    return "%2F".join(map(_decode, path.split("%2F")))


def _cut_at_terminator(path: str) -> str:
    return re.split(r"[#?\0]", path, maxsplit=1)[0]


def _backslashes_to_slashes(path: str) -> str:
    return path.replace("\\", "/")


def _drop_parameters(path: str) -> str:
    return re.sub(r";[^/]*", "", path)


def _merge_slashes(path: str) -> str:
    return re.sub(r"//+", "/", path)


def _resolve_dots(path: str) -> str:
    kept: list[str] = []
    segments = path.split("/")[1:]
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments and segments[-1] in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)


# Each stage is optional. Dots come twice, as servers resolve them before decoding or after it.
_STAGES: tuple[tuple[Step, ...], ...] = (
    (_resolve_dots,),
    (_decode_but_slashes, _decode, _decode_twice),
    (_cut_at_terminator,),
    (_backslashes_to_slashes,),
    (_drop_parameters,),
    (_merge_slashes,),
    (_resolve_dots,),
)
