"""Holds one sandbox's real values. This is the only module that unwraps them."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import trio
from pydantic import SecretBytes

from keyless_gateway import limits
from keyless_gateway.errors import SecretError
from keyless_gateway.scrub.needle import Needle
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.secrets.placeholders import make_placeholder, well_known_prefix
from keyless_gateway.secrets.sources import read_secret
from keyless_policies.hosts import HostPattern
from keyless_policies.model import CommandSource, Secret

# A host may still echo a value after it was replaced by a newer one.
_VALUES_REMEMBERED = 32

type _Reader = Callable[[Secret], Awaitable[SecretBytes]]


@dataclass
class _Slot:
    secret: Secret
    prefix: bytes
    placeholder: bytes
    read: _Reader
    value: SecretBytes = field(default=SecretBytes(b""))
    expires: float = math.inf
    needles: list[Needle] = field(default_factory=list)
    refreshing: trio.Lock = field(default_factory=trio.Lock)


class Vault:
    """It never forgets: a secret that leaves the policy keeps its placeholder, and is still scrubbed."""

    def __init__(self, earlier_placeholders: Mapping[str, bytes] | None = None) -> None:
        self._earlier = earlier_placeholders or {}
        self._slots: dict[str, _Slot] = {}
        self._bound: set[HostPattern] = set()
        self.scrubber = Scrubber()  # for responses
        self.redactor = Scrubber()  # for files and logs, where `scrub: false` does not apply
        self.is_bound = lru_cache(maxsize=256)(self._is_bound)

    async def load(self, secrets: Iterable[Secret], environ: Mapping[str, str]) -> None:
        """Read the values not yet held. The error names each one that is missing, and nothing changes."""
        secrets, read = list(secrets), _reader(dict(environ))
        values, problems = {}, []
        for secret in secrets:
            try:
                if not self._holds(secret):
                    values[secret.name] = await read(secret)
            except SecretError as error:
                problems.append(str(error))
        if problems:
            raise SecretError("\n".join(problems))
        for secret in secrets:
            if secret.name in values:
                self._add(secret, values[secret.name], read)
            self._slots[secret.name].secret = secret
            self._bound.update(rule.host for rule in secret.to)
        self.is_bound.cache_clear()

    @property
    def placeholders(self) -> dict[str, bytes]:
        return {name: slot.placeholder for name, slot in self._slots.items()}

    @property
    def secrets(self) -> dict[str, Secret]:
        return {name: slot.secret for name, slot in self._slots.items()}

    async def refresh(self, name: str) -> None:
        """Read a value again if its ttl has passed."""
        slot = self._slots[name]
        if trio.current_time() >= slot.expires:
            async with slot.refreshing:
                if trio.current_time() >= slot.expires:
                    self._store(slot, await slot.read(slot.secret))

    def swap(self, name: str, text: bytes) -> bytes:
        slot = self._slots[name]
        return text.replace(slot.placeholder, slot.value.get_secret_value())

    def found_in(self, text: bytes) -> list[str]:
        """The names of the secrets whose values the text holds, in any form that is scrubbed."""
        return [name for name, slot in self._slots.items() if any(n.find(text) for n in slot.needles)]

    def redact(self, text: str) -> str:
        return self.redactor.scrub(text.encode(errors="surrogateescape"))[0].decode(errors="backslashreplace")

    def redact_file(self, content: bytes) -> bytes:
        """In anything but text, a length may be written down where we cannot see it."""
        return self.redactor.scrub(content, keep_length=b"\0" in content)[0]

    def _is_bound(self, host: str) -> bool:
        """Whether any secret was ever bound to the host, on whichever port."""
        return any(pattern.matches_host(host) for pattern in self._bound)

    def _holds(self, secret: Secret) -> bool:
        slot = self._slots.get(secret.name)
        return slot is not None and (slot.secret.source, slot.secret.scrub) == (secret.source, secret.scrub)

    def _add(self, secret: Secret, value: SecretBytes, read: _Reader) -> None:
        real = value.get_secret_value()
        if not (slot := self._slots.get(secret.name)):
            prefix = well_known_prefix(real) if secret.prefix is None else secret.prefix.encode()
            placeholder = self._earlier.get(secret.name) or make_placeholder(prefix, len(real))
            prefix = prefix if placeholder.startswith(prefix) else b""
            slot = self._slots[secret.name] = _Slot(secret, prefix, placeholder, read)
        slot.secret, slot.read, slot.value = secret, read, SecretBytes(b"")
        self._store(slot, value)

    def _store(self, slot: _Slot, value: SecretBytes) -> None:
        source, real = slot.secret.source, value.get_secret_value()
        ttl = source.ttl if isinstance(source, CommandSource) else None
        slot.expires = trio.current_time() + (ttl or math.inf)
        if value != slot.value and len(real) >= limits.MIN_SCRUBBED_SECRET_BYTES:
            slot.needles = [*slot.needles, Needle(real, slot.placeholder, slot.prefix)][-_VALUES_REMEMBERED:]
            slots = self._slots.values()
            self.redactor.needles = [needle for each in slots for needle in each.needles]
            self.scrubber.needles = [needle for each in slots if each.secret.scrub for needle in each.needles]
        slot.value = value


def _reader(environ: Mapping[str, str]) -> _Reader:
    """A closure, so that the variables are never printed with the vault."""

    async def read(secret: Secret) -> SecretBytes:
        return await read_secret(secret, environ)

    return read
