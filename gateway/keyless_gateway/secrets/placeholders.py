"""Placeholders: a key's public prefix, length and format, and otherwise random."""

import base64
import json
import os
import random
import re
import string
import uuid
from contextlib import suppress

MIN_RANDOM_CHARACTERS = 8

_TOKEN = string.ascii_letters + string.digits
_JWT = re.compile(rb"(eyJ[\w-]+)\.(eyJ[\w-]+)\.([\w-]{16,})")
_ALGORITHM = re.compile(r"(HS|RS|ES|PS)(256|384|512)|EdDSA")
_YEAR_2100 = 4102444800
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# Each is long enough that a password does not have it by chance. A group's length is kept, and its alphabet.
_FORMATS = (
    (re.compile(rb"([0-9a-f]{32,})"), ["0123456789abcdef"]),
    (re.compile(rb"([0-9A-F]{32,})"), ["0123456789ABCDEF"]),
    (re.compile(rb"(?<=^A[KS]IA)([A-Z2-7]{16})"), [string.ascii_uppercase + "234567"]),
    (re.compile(rb"([0-9]{6,12}):([\w-]{30,})"), ["123456789", _TOKEN]),  # a Telegram bot's
    (re.compile(rb"((?:[A-Za-z0-9+/]{4}){6,}[A-Za-z0-9+/]{1,2})([A-Za-z0-9+/])={1,2}"), [_TOKEN, "AQgw"]),
)

# Longer prefixes come before the shorter ones that they start with.
_WELL_KNOWN_PREFIXES = (
    *(b"sk-ant-api03-", b"sk-ant-oat01-", b"sk-ant-admin01-", b"sk-ant-"),
    *(b"sk-proj-", b"sk-svcacct-", b"sk-admin-", b"sk-or-v1-", b"sk-"),
    *(b"github_pat_", b"ghp_", b"gho_", b"ghu_", b"ghs_", b"ghr_", b"glpat-"),
    *(b"sk_live_", b"sk_test_", b"rk_live_", b"rk_test_", b"xoxb-", b"xoxp-", b"xapp-"),
    *(b"AIza", b"ya29.", b"AKIA", b"ASIA", b"hf_", b"npm_", b"pypi-", b"gsk_", b"xai-", b"pplx-", b"eyJ"),
)


def well_known_prefix(value: bytes) -> bytes:
    return next((prefix for prefix in _WELL_KNOWN_PREFIXES if value.startswith(prefix)), b"")


def make_placeholder(prefix: bytes, length: int) -> bytes:
    return prefix + _random(_TOKEN, max(length - len(prefix), MIN_RANDOM_CHARACTERS))


def placeholder_like(key: bytes, prefix: bytes) -> bytes:
    """A client that parses its key takes this too."""
    if b"eyJ".startswith(prefix) and (jwt := _JWT.fullmatch(key)) and (made := _jwt_like(jwt)):
        return made
    if key.startswith(prefix):
        if _UUID.fullmatch(key, len(prefix)):
            return prefix + str(uuid.uuid4()).encode()
        for pattern, alphabets in _FORMATS:
            if match := pattern.fullmatch(key, len(prefix)):
                placeholder = bytearray(key)
                for group, alphabet in enumerate(alphabets, 1):
                    placeholder[slice(*match.span(group))] = _random(alphabet, len(match[group]))
                return bytes(placeholder)
    return make_placeholder(prefix, len(key))


def _jwt_like(jwt: re.Match[bytes]) -> bytes | None:
    """Only the algorithm's name is the key's own. No claim is, as one may be a secret itself."""
    algorithm = ""
    with suppress(ValueError, KeyError, RecursionError):
        algorithm = str(json.loads(base64.urlsafe_b64decode(jwt[1] + b"=="))["alg"])
    header = _part({"alg": algorithm if _ALGORITHM.fullmatch(algorithm) else "HS256", "typ": "JWT"})
    # Base64 has no length of 4n + 1, so the signature may have to differ by a byte.
    for count in (len(jwt[3]) * 3 // 4, len(jwt[3]) * 3 // 4 - 1):
        signature = base64.urlsafe_b64encode(os.urandom(count)).rstrip(b"=")
        room = len(jwt[0]) - len(header) - len(signature) - 2
        for claims in ({"exp": _YEAR_2100, "sub": ""}, {"sub": ""}):
            filler = _random(_TOKEN, max(room * 3 // 4 - len(_json(claims)), 0)).decode()
            if len(payload := _part({**claims, "sub": filler})) == room:
                return b".".join([header, payload, signature])
    return None


def _json(fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _part(fields: object) -> bytes:
    return base64.urlsafe_b64encode(_json(fields)).rstrip(b"=")


def _random(alphabet: str, count: int) -> bytes:
    return "".join(random.SystemRandom().choices(alphabet, k=count)).encode()
