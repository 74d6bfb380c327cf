"""Holds one sandbox's real values. This is the only module that unwraps them, and only against a current grant."""

import hashlib
import hmac
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from urllib.parse import quote_from_bytes

import trio
from pydantic import SecretBytes

from keyless_gateway import limits
from keyless_gateway.admission.facts import Sighting
from keyless_gateway.admission.grants import Grant
from keyless_gateway.admission.snapshot import Snapshot
from keyless_gateway.errors import SecretError, StaleGrant, refusal
from keyless_gateway.scrub.needle import Needle, ShortNeedle
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.secrets import escapes
from keyless_gateway.secrets.placeholders import placeholder_like, well_known_prefix
from keyless_gateway.secrets.redactor import Redactor
from keyless_gateway.secrets.sigv4 import Signer
from keyless_gateway.secrets.sources import read_secret
from keyless_policies.decide import Judge
from keyless_policies.model import (
    AWS_VARIABLES,
    CommandSource,
    DotenvSource,
    FileSource,
    IssuedSource,
    Policy,
    Secret,
)
from keyless_policies.proxies import Proxies
from keyless_policies.reasons import Reason

type _Found = Mapping[str, SecretBytes]  # by variable


@dataclass
class _Value:
    prefix: bytes
    placeholder: bytes
    real: SecretBytes = field(default=SecretBytes(b""))  # empty if its secret's source gives none now
    issuer: tuple[str, int, int] | None = (
        None  # a token's host and port, and the edition that it was issued for
    )

    def __post_init__(self) -> None:
        # A prefix may have characters that URLs escape.
        self.spellings = {self.placeholder, quote_from_bytes(self.placeholder, "").encode()}


@dataclass
class _Slot:
    secret: Secret
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    edition: int = 0
    expires: float = math.inf
    values: dict[str, _Value] = field(default_factory=dict)  # by variable, or for tokens by placeholder
    needles: dict[bytes, Needle] = field(default_factory=dict)  # of all that it ever held, by digest


class Vault:
    """It never forgets: a secret that leaves the policy keeps its placeholder, and is still scrubbed."""

    def __init__(self, earlier_placeholders: Mapping[str, str] | None = None) -> None:
        self.snapshot = Snapshot.of(Policy())
        self.scrubber = Scrubber()  # for responses
        self.redactor = Redactor()
        self._earlier = earlier_placeholders or {}
        self._slots: dict[str, _Slot] = {}
        self._owners: dict[bytes, str] = {}

    async def read(self, policy: Policy, environ: Mapping[str, str]) -> tuple[dict[str, _Found], list[str]]:
        """The values that are not yet held, and what is wrong with those that cannot be read. Nothing changes."""
        found, problems = dict[str, _Found](), []
        for name, secret in policy.secrets.items():
            if name not in self._slots or _identity(self._slots[name].secret) != _identity(secret):
                try:
                    found[name] = await read_secret(secret, environ, may_prompt=True)
                except SecretError as error:
                    found[name] = {}
                    problems.append(str(error))
        return found, problems

    def install(
        self, judge: Judge, proxies: Proxies, found: Mapping[str, _Found], environ: Mapping[str, str]
    ) -> None:
        """Starts a new generation, all at once."""
        secrets, environ = judge.policy.secrets, dict(environ)
        for name, secret in secrets.items():
            slot = self._slots.pop(name) if name in self._slots else _Slot(secret)
            self._slots[name] = slot  # those in force come last, and so win a placeholder that two have had
            slot.secret = secret
            if name in found:
                slot.environ, slot.edition = environ, slot.edition + 1
                self._store(slot, found[name])
            for value in slot.values.values():
                self._cover(slot, value)
        self.snapshot = Snapshot(
            judge,
            {name: slot.secret for name, slot in self._slots.items()},
            {name: slot.edition for name, slot in self._slots.items()},
            self.snapshot.scrubbed_hosts.union(rule.host for each in secrets.values() for rule in each.to),
            proxies,
        )
        self._index_needles()
        self._index_placeholders()

    def is_due(self, name: str) -> bool:
        return trio.current_time() >= self._slots[name].expires

    async def renew(self, name: str) -> None:
        """A result that comes after the secret got another source is dropped."""
        slot = self._slots[name]
        edition, found = slot.edition, await read_secret(slot.secret, slot.environ, may_prompt=False)
        if slot.edition == edition:
            self._store(slot, found)
            if len(slot.needles) > limits.REMEMBERED_VALUES:  # the older half has long expired
                slot.needles = dict(list(slot.needles.items())[limits.REMEMBERED_VALUES // 2 :])
                self._store(slot, found)
                self._index_needles()
            self._index_placeholders()
            self.snapshot = replace(self.snapshot)

    def placeholders(self, *, in_force: bool = False) -> dict[str, str]:
        """By variable: all that were ever given out, or those that the sandbox's environment has now."""
        names = self.snapshot.policy.secrets if in_force else self._slots
        return {
            variable: slot.values[variable].placeholder.decode()
            for slot in map(self._slots.__getitem__, names)
            for variable in slot.secret.variables
            if variable in slot.values
        }

    def placeholders_in(self, text: bytes) -> dict[bytes, str]:
        """Each with its secret's name."""
        return {placeholder: name for placeholder, name in self._owners.items() if placeholder in text}

    def swap(self, grant: Grant, swap: Sighting, text: bytes, escape: escapes.Escape) -> bytes:
        slot = self._opened(grant, swap)
        if escape not in escapes.BY_PLACE[swap.place]:
            raise StaleGrant("that form is not scrubbed")
        for key, value in [] if slot.secret.signs else list(slot.values.items()):
            for spelling in (each for each in value.spellings if value.real and each in text):
                real = escape(value.real.get_secret_value())
                if text.count(spelling) * (len(real) - len(spelling)) > limits.BODY_BYTES:
                    message = f"{swap.secret} stands too many times in one message."
                    raise refusal(Reason.LIMIT_REACHED, message, status=413)
                text = text.replace(spelling, real)
                slot.values[key] = slot.values.pop(key)  # use keeps a token
        return text

    def signer(self, grant: Grant, swap: Sighting, scope: bytes) -> Signer:
        values = map(self._opened(grant, swap).values.get, AWS_VARIABLES)
        return _signer(scope, *(value.real.get_secret_value() if value else b"" for value in values))

    def placeholder_signer(self, name: str, scope: bytes) -> Signer:
        values = map(self._slots[name].values.get, AWS_VARIABLES)
        return _signer(scope, *(value.placeholder if value else b"" for value in values))

    def keep_token(self, grant: Grant, name: str, token: bytes) -> bytes:
        """Returns its placeholder. The grant is the one that the request for it was sent with."""
        slot, prefix = self._slots[name], well_known_prefix(token)
        known = slot.needles.get(_digest(token))
        if not known and len(slot.needles) >= limits.REMEMBERED_VALUES:
            message = f"{name} has come to the limit of {limits.REMEMBERED_VALUES}. Start the sandbox anew."
            raise refusal(Reason.LIMIT_REACHED, message, status=403)
        placeholder = known.placeholder if known else placeholder_like(token, prefix)
        issuer = (grant.request.host, grant.request.port, grant.snapshot.editions[_parent(slot)])
        slot.values.pop(placeholder.decode(), None)
        slot.values[placeholder.decode()] = value = _Value(prefix, placeholder, SecretBytes(token), issuer)
        self._cover(slot, value)
        self._index_placeholders()
        return placeholder

    def _opened(self, grant: Grant, swap: Sighting) -> _Slot:
        if grant.snapshot is not self.snapshot or grant.unread or grant.question or swap not in grant.swaps:
            raise StaleGrant
        return self._slots[swap.secret]

    def _store(self, slot: _Slot, found: _Found) -> None:
        secret = slot.secret
        ttl = secret.source.ttl if isinstance(secret.source, CommandSource) else None
        slot.expires = trio.current_time() + (ttl or math.inf)
        for variable, real in found.items():
            if variable not in slot.values:
                plain = real.get_secret_value()
                prefix = well_known_prefix(plain) if secret.prefix is None else secret.prefix.encode()
                placeholder = self._earlier.get(variable, "").encode() or placeholder_like(plain, prefix)
                slot.values[variable] = _Value(prefix if placeholder.startswith(prefix) else b"", placeholder)
        for variable, value in slot.values.items():
            if not value.issuer:
                value.real = found.get(variable, SecretBytes(b""))
                self._cover(slot, value)
        if found and isinstance(secret.source, FileSource | DotenvSource):
            path = Path(os.path.realpath(secret.source.path))
            needles = [slot.needles[_digest(real.get_secret_value())] for real in found.values()]
            sources = self.redactor.sources
            self.redactor.sources = {**sources, path: [*sources.get(path, ()), *needles]}

    def _cover(self, slot: _Slot, value: _Value) -> None:
        """From now on, each form in which the value can be sent is scrubbed."""
        secret, plain = slot.secret, value.real.get_secret_value()
        for form in escapes.forms_of(plain, secret.places) if plain else ():
            if _digest(form) in slot.needles:
                continue
            if len(plain) >= limits.MIN_SCRUBBED_SECRET_BYTES:
                needle = Needle(form, value.placeholder, value.prefix, secret.name)
            else:
                needle = ShortNeedle(form, value.placeholder, _labels(secret), secret.name)
            slot.needles[_digest(form)] = needle
            self.redactor.scrubber.add(needle)
            if _is_scrubbed(slot, needle):
                self.scrubber.add(needle)

    def _index_needles(self) -> None:
        needles = [(slot, needle) for slot in self._slots.values() for needle in slot.needles.values()]
        self.redactor.scrubber.search_for([needle for _, needle in needles])
        self.scrubber.search_for([needle for slot, needle in needles if _is_scrubbed(slot, needle)])

    def _index_placeholders(self) -> None:
        for slot in self._slots.values():
            if isinstance(slot.secret.source, IssuedSource):
                vouched = [pair for pair in slot.values.items() if self._vouches(_parent(slot), pair[1])]
                slot.values = dict(vouched[-limits.ISSUED_TOKENS :])
        self._owners = {
            spelling: name
            for name, slot in self._slots.items()
            for variable, value in slot.values.items()
            if value.real and (not slot.secret.signs or variable == AWS_VARIABLES[0])
            for spelling in value.spellings
        }

    def _vouches(self, parent: str, token: _Value) -> bool:
        """A token is its secret's only while that has the source and the host that it had."""
        assert token.issuer
        slot, (host, port, edition) = self._slots[parent], token.issuer
        return edition == slot.edition and any(rule.host.matches(host, port) for rule in slot.secret.to)


def _identity(secret: Secret) -> object:
    """If this is unchanged, the secret's value is not read again."""
    return secret.source, secret.scrub, secret.signs


def _parent(slot: _Slot) -> str:
    assert isinstance(slot.secret.source, IssuedSource)
    return slot.secret.source.parent


def _labels(secret: Secret) -> list[str]:
    """The names that its value goes by in files."""
    return [secret.name, *(getattr(secret.source, kind, secret.name) for kind in ("key", "variable"))]


def _is_scrubbed(slot: _Slot, needle: Needle) -> bool:
    return slot.secret.scrub and not isinstance(needle, ShortNeedle)


def _digest(value: bytes) -> bytes:
    return hashlib.sha256(value).digest()


def _signer(scope: bytes, key_id: bytes, secret_key: bytes, token: bytes) -> Signer:
    key = reduce(lambda key, part: hmac.digest(key, part, "sha256"), scope.split(b"/"), b"AWS4" + secret_key)
    return Signer(key_id, token, lambda text: hmac.digest(key, text, "sha256").hex().encode())
