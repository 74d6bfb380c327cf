"""Finds the placeholders in a request's head, and whatever could be a credential beside them."""

import base64
import binascii
import re
from collections.abc import Callable, Sequence

from keyless_gateway.admission.facts import Field, Sighting
from keyless_gateway.secrets.placeholders import well_known_prefix

type Fields = Sequence[tuple[bytes, bytes]]
type Finder = Callable[[bytes], dict[bytes, str]]  # each placeholder in a text, with its secret's name

BASIC = re.compile(rb"(basic[ \t]+)([A-Za-z0-9+/_-]+)={0,2}", re.IGNORECASE)

_WORD = re.compile(rb"[^\s,;:=\"'\0]+")
_EMAIL = re.compile(rb"[^@]+@[\w-]+(\.[\w-]+)+")
_CHANGE_OF_KIND = re.compile(rb"(?=[a-z][A-Z0-9]|[A-Z][0-9]|[0-9][A-Za-z])")
_LONG_RUN = re.compile(rb"[A-Za-z0-9]{21}")
# What APIs ask for as the password, where the key is the user name.
_FILLER = re.compile(rb".{0,6}|x-oauth-basic|api[_-]?(token|key)|password|\0", re.IGNORECASE)


def read_head(fields: Fields, target: bytes, find: Finder) -> tuple[tuple[Sighting, ...], tuple[Field, ...]]:
    sightings, filled = dict[Sighting, None](), []
    has_any = bool(find(b"\n".join([target, *(value for _, value in fields)])))
    for name, value in fields:
        header, found, pair = name.decode().lower(), find(value) if has_any else {}, b""
        if not found and (pair := basic_credentials(value)):
            found = find(pair)
        if found:
            secrets = tuple(dict.fromkeys(found.values()))
            sightings |= dict.fromkeys(Sighting(secret, "header", header) for secret in secrets)
            filled.append(Field(header, secrets, _strangers(pair or value, list(found), is_basic=bool(pair))))
        elif value:
            filled.append(Field(header))
    for place, text in zip(("path", "query"), target.partition(b"?")[::2], strict=True) if has_any else ():
        sightings |= dict.fromkeys(Sighting(secret, place) for secret in find(text).values())
    return tuple(sightings), tuple(filled)


def basic_credentials(value: bytes) -> bytes:
    basic = BASIC.fullmatch(value)
    try:
        return base64.urlsafe_b64decode(basic[2] + b"==") if basic else b""
    except binascii.Error:
        return b""


def _strangers(text: bytes, placeholders: list[bytes], *, is_basic: bool) -> tuple[str, ...]:
    """Servers differ in which half of Basic, or which word of a header, they take for the key."""
    for placeholder in placeholders:
        text = text.replace(placeholder, b"\0")
    if is_basic and b"\0" not in (password := text.partition(b":")[2]) and not _FILLER.fullmatch(password):
        words = [password, *filter(could_be_a_key, _WORD.findall(text.partition(b":")[0]))]
    else:
        words = list(filter(could_be_a_key, _WORD.findall(text)))
    return tuple(word.decode(errors="replace") for word in words)


def could_be_a_key(word: bytes) -> bool:
    """As against a name, which is short, an address, or made of words."""
    if len(word) < 16 or _EMAIL.fullmatch(word):
        return False
    return bool(
        well_known_prefix(word)
        or _LONG_RUN.search(word)
        or len(_CHANGE_OF_KIND.findall(word)) > 4
        or len(word) - len(word.translate(None, b"123456789")) > 9
    )
