"""Holds one sandbox's real values. This is the only module that unwraps them."""

import hmac
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import NamedTuple
from urllib.parse import quote_from_bytes

import trio
from pydantic import SecretBytes

from keyless_gateway import limits
from keyless_gateway.errors import SecretError
from keyless_gateway.scrub.needle import Needle
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.secrets.placeholders import make_placeholder, well_known_prefix
from keyless_gateway.secrets.sources import read_secret
from keyless_policies.hosts import HostPattern
from keyless_policies.model import AWS_VARIABLES, CommandSource, Policy, Secret

# A host may still echo a value after it was replaced by a newer one.
_VALUES_REMEMBERED = 32

type _Reader = Callable[[Secret], Awaitable[dict[str, SecretBytes]]]


class Signer(NamedTuple):
    key_id: bytes
    token: bytes
    sign: Callable[[bytes], bytes]

    def __repr__(self) -> str:
        return "<Signer>"


@dataclass
class _Value:
    prefix: bytes
    placeholder: bytes
    real: SecretBytes = field(default=SecretBytes(b""))
    needles: list[Needle] = field(default_factory=list)

    @property
    def spellings(self) -> set[bytes]:
        """A prefix may have characters that URLs escape."""
        return {self.placeholder, quote_from_bytes(self.placeholder, "").encode()}

    def set(self, real: SecretBytes) -> None:
        plain = real.get_secret_value()
        if real != self.real and len(plain) >= limits.MIN_SCRUBBED_SECRET_BYTES:
            self.needles = [*self.needles, Needle(plain, self.placeholder, self.prefix)][-_VALUES_REMEMBERED:]
        self.real = real


@dataclass
class _Slot:
    secret: Secret
    read: _Reader
    values: dict[str, _Value] = field(
        default_factory=dict
    )  # by variable, or for issued tokens by placeholder
    expires: float = math.inf
    refreshing: trio.Lock = field(default_factory=trio.Lock)


class Vault:
    """It never forgets: a secret that leaves the policy keeps its placeholder, and is still scrubbed."""

    def __init__(self, earlier_placeholders: Mapping[str, bytes] | None = None) -> None:
        self._earlier = earlier_placeholders or {}
        self._slots: dict[str, _Slot] = {}
        self._bound: set[HostPattern] = set()
        self._owners: dict[bytes, str] = {}
        self._placeholder = re.compile(b"(?!)")
        self.scrubber = Scrubber()  # for responses
        self.redactor = Scrubber()  # for files and logs, where `scrub: false` does not apply
        self.is_bound = lru_cache(maxsize=256)(self._is_bound)

    async def load(self, secrets: Iterable[Secret], environ: Mapping[str, str]) -> None:
        """Read the values not yet held. The error names each one that is missing, and nothing changes."""
        secrets, read = list(secrets), _reader(dict(environ))
        found, problems = {}, []
        for secret in secrets:
            try:
                if not self._holds(secret):
                    found[secret.name] = await read(secret)
            except SecretError as error:
                problems.append(str(error))
        if problems:
            raise SecretError("\n".join(problems))
        for secret in secrets:
            slot = self._slots.setdefault(secret.name, _Slot(secret, read))
            slot.secret = secret
            if secret.name in found:
                slot.read = read
                self._store(slot, found[secret.name])
            self._bound.update(rule.host for rule in secret.to)
        self.is_bound.cache_clear()
        self._index()

    @property
    def placeholders(self) -> dict[str, bytes]:
        """By variable."""
        slots = self._slots.values()
        return {
            name: slot.values[name].placeholder
            for slot in slots
            for name in slot.secret.variables
            if name in slot.values
        }

    def variables(self, policy: Policy) -> dict[str, str]:
        """What a sandbox under the policy has in its environment."""
        slots = [self._slots[name] for name in policy.secrets]
        return {
            name: slot.values[name].placeholder.decode()
            for slot in slots
            for name in slot.secret.variables
            if name in slot.values
        }

    def secret(self, name: str) -> Secret:
        return self._slots[name].secret

    def placeholders_in(self, text: bytes) -> list[str]:
        """The names of their secrets."""
        found = self._placeholder.findall(text)
        return list(dict.fromkeys(map(self._owners.__getitem__, found))) if found else []

    async def refresh(self, name: str) -> None:
        """Read a value again if its ttl has passed."""
        slot = self._slots[name]
        if trio.current_time() >= slot.expires:
            async with slot.refreshing:
                if trio.current_time() >= slot.expires:
                    self._store(slot, await slot.read(slot.secret))
                    self._index()

    def swap(self, name: str, text: bytes, escape: Callable[[bytes], bytes] = bytes) -> bytes:
        slot = self._slots[name]
        for value in () if slot.secret.signs else slot.values.values():
            for spelling in value.spellings if escape is not bytes else (value.placeholder,):
                if spelling in text:
                    real = escape(value.real.get_secret_value())
                    if text.count(spelling) * (len(real) - len(spelling)) > limits.BODY_BYTES:
                        raise SecretError(f"{name} stands too many times in one message")
                    text = text.replace(spelling, real)
        return text

    def signer(self, name: str, scope: bytes, *, real: bool) -> Signer:
        """For AWS Signature Version 4, with the real credentials or with their placeholders."""
        values = [self._slots[name].values.get(variable) for variable in AWS_VARIABLES]
        key_id, secret_key, token = (
            b"" if not value else value.real.get_secret_value() if real else value.placeholder
            for value in values
        )
        key = reduce(
            lambda key, part: hmac.digest(key, part, "sha256"), scope.split(b"/"), b"AWS4" + secret_key
        )
        return Signer(key_id, token, lambda text: hmac.digest(key, text, "sha256").hex().encode())

    def capture(self, name: str, token: bytes) -> bytes:
        """Keep a token that a host issued, and give its placeholder."""
        values, real = self._slots[name].values, SecretBytes(token)
        if not (value := next((each for each in values.values() if each.real == real), None)):
            prefix = well_known_prefix(token)
            (value := _Value(prefix, make_placeholder(prefix, len(token)))).set(real)
        values.pop(value.placeholder.decode(), None)
        values[value.placeholder.decode()] = value
        if len(values) > limits.ISSUED_TOKENS:
            del values[next(iter(values))]
        self._index()
        return value.placeholder

    def found_in(self, text: bytes) -> list[str]:
        """The names of the secrets whose values the text holds, in any form that is scrubbed."""
        if not self.redactor.scrub(text)[1]:
            return []
        return [name for name, slot in self._slots.items() if any(each.find(text) for each in _needles(slot))]

    def redact(self, text: str) -> str:
        return self.redactor.scrub(text.encode(errors="surrogateescape"))[0].decode(errors="backslashreplace")

    def redact_file(self, content: bytes) -> bytes:
        """In anything but text, a length may be written down where we cannot see it."""
        return self.redactor.scrub(content, keep_length=b"\0" in content)[0]

    def _is_bound(self, host: str) -> bool:
        """Whether any secret was ever bound to the host, on whichever port."""
        return any(pattern.matches_host(host) for pattern in self._bound)

    def _holds(self, secret: Secret) -> bool:
        held = self._slots[secret.name].secret if secret.name in self._slots else None
        return held is not None and (held.source, held.scrub, held.signs) == (
            secret.source,
            secret.scrub,
            secret.signs,
        )

    def _store(self, slot: _Slot, found: Mapping[str, SecretBytes]) -> None:
        secret = slot.secret
        ttl = secret.source.ttl if isinstance(secret.source, CommandSource) else None
        slot.expires = trio.current_time() + (ttl or math.inf)
        for variable in secret.variables:
            real = found.get(variable, SecretBytes(b""))
            if real and variable not in slot.values:
                prefix = (
                    well_known_prefix(real.get_secret_value())
                    if secret.prefix is None
                    else secret.prefix.encode()
                )
                placeholder = self._earlier.get(variable) or make_placeholder(prefix, len(real))
                slot.values[variable] = _Value(prefix if placeholder.startswith(prefix) else b"", placeholder)
            if variable in slot.values:
                slot.values[variable].set(real)

    def _index(self) -> None:
        slots = self._slots.values()
        self.redactor.search_for([needle for slot in slots for needle in _needles(slot)])
        self.scrubber.search_for([needle for slot in slots if slot.secret.scrub for needle in _needles(slot)])
        self._owners = {
            spelling: slot.secret.name
            for slot in slots
            for variable, value in slot.values.items()
            if not slot.secret.signs or variable == AWS_VARIABLES[0]
            for spelling in value.spellings
        }
        self._placeholder = re.compile(b"|".join(map(re.escape, self._owners)) or b"(?!)")


def _needles(slot: _Slot) -> list[Needle]:
    return [needle for value in slot.values.values() for needle in value.needles]


def _reader(environ: Mapping[str, str]) -> _Reader:
    """A closure, so that the variables are never printed with the vault."""

    async def read(secret: Secret) -> dict[str, SecretBytes]:
        return await read_secret(secret, environ)

    return read
