"""Holds one sandbox's real values. This is the only module that unwraps them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import trio
from pydantic import SecretBytes

from keyless_gateway.errors import SecretError
from keyless_gateway.scrub.needle import Needle
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.secrets.placeholders import make_placeholder, well_known_prefix
from keyless_gateway.secrets.sources import read_secret
from keyless_policies.model import CommandSource, Secret

# A host may still echo a value after it was replaced by a newer one.
_VALUES_REMEMBERED = 32


@dataclass
class _Slot:
    secret: Secret
    prefix: bytes
    placeholder: bytes
    value: SecretBytes = field(default=SecretBytes(b""))
    expires: float = math.inf
    needles: list[Needle] = field(default_factory=list)
    refreshing: trio.Lock = field(default_factory=trio.Lock)


class Vault:
    def __init__(self, environ: Mapping[str, str]) -> None:
        environ = dict(environ)

        async def read(secret: Secret) -> SecretBytes:
            return await read_secret(secret, environ)

        self._read = read  # a closure, so that the variables are never printed with the vault
        self._slots: dict[str, _Slot] = {}
        self.scrubber = Scrubber()

    @classmethod
    async def open(cls, secrets: Iterable[Secret], environ: Mapping[str, str]) -> Self:
        """Read every value. The error names each secret that is missing."""
        vault = cls(environ)
        problems = []
        for secret in secrets:
            try:
                vault._add(secret, await vault._read(secret))
            except SecretError as error:
                problems.append(str(error))
        if problems:
            raise SecretError("\n".join(problems))
        return vault

    @property
    def placeholders(self) -> dict[str, bytes]:
        return {name: slot.placeholder for name, slot in self._slots.items()}

    async def refresh(self, name: str) -> None:
        """Read a value again if its ttl has passed."""
        slot = self._slots[name]
        if trio.current_time() >= slot.expires:
            async with slot.refreshing:
                if trio.current_time() >= slot.expires:
                    self._store(slot, await self._read(slot.secret))

    def swap(self, name: str, text: bytes) -> bytes:
        slot = self._slots[name]
        return text.replace(slot.placeholder, slot.value.get_secret_value())

    def found_in(self, text: bytes) -> list[str]:
        """The names of the secrets whose values the text holds, in any form that is scrubbed."""
        return [name for name, slot in self._slots.items() if any(n.find(text) for n in slot.needles)]

    def redact(self, text: str) -> str:
        return self.scrubber.scrub(text.encode(errors="surrogateescape"))[0].decode(errors="backslashreplace")

    def _add(self, secret: Secret, value: SecretBytes) -> None:
        real = value.get_secret_value()
        prefix = well_known_prefix(real) if secret.prefix is None else secret.prefix.encode()
        if real in prefix:
            raise SecretError(
                f"secret {secret.name} ({secret.origin}): `prefix` holds the whole value: shorten it"
            )
        self._slots[secret.name] = slot = _Slot(secret, prefix, make_placeholder(prefix, len(real)))
        self._store(slot, value)

    def _store(self, slot: _Slot, value: SecretBytes) -> None:
        source = slot.secret.source
        if isinstance(source, CommandSource) and source.ttl:
            slot.expires = trio.current_time() + source.ttl
        if slot.secret.scrub and value != slot.value:
            needle = Needle(value.get_secret_value(), slot.placeholder, slot.prefix)
            slot.needles = [*slot.needles, needle][-_VALUES_REMEMBERED:]
            self.scrubber.needles = [needle for each in self._slots.values() for needle in each.needles]
        slot.value = value
