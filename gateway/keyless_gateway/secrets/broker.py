"""Finds placeholders in a request's headers, judges where they are going, and swaps them."""

import base64
import binascii
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from keyless_gateway.errors import Refusal, refusal
from keyless_gateway.secrets.vault import Vault
from keyless_policies.decide import Decision, Judge, Request, ambiguous, narrow_rule
from keyless_policies.model import Secret
from keyless_policies.reasons import Reason

type Fields = Sequence[tuple[bytes, bytes]]

_BASIC = re.compile(rb"(basic[ \t]+)([A-Za-z0-9+/]+)={0,2}", re.IGNORECASE)


@dataclass
class Carried:
    """The placeholders in a request's headers."""

    swaps: list[tuple[int, str]] = field(default_factory=list)  # the header's position, the secret's name
    unswapped: list[tuple[str, str]] = field(default_factory=list)  # the secret's name, the header's
    bare_headers: list[str] = field(default_factory=list)  # those with a value but no placeholder to swap

    @property
    def names(self) -> list[str]:
        return sorted({name for _, name in self.swaps})


class Broker:
    def __init__(self, vault: Vault, judge: Judge) -> None:
        self._vault = vault
        self._judge = judge
        self._secrets = vault.secrets
        self._names = {text: name for name, text in vault.placeholders.items()}
        self._placeholder = re.compile(b"|".join(map(re.escape, self._names)) or b"(?!)")

    def find(self, fields: Fields) -> Carried:
        carried = Carried()
        for position, (raw_name, value) in enumerate(fields if self._names else ()):
            header = raw_name.decode().lower()
            found = self._placeholder.findall(value) or self._placeholder.findall(_basic_credentials(value))
            swaps = len(carried.swaps)
            for name in dict.fromkeys(self._names[text] for text in found):
                if header in self._secrets[name].headers:
                    carried.swaps.append((position, name))
                else:
                    carried.unswapped.append((name, header))
            if value and len(carried.swaps) == swaps:
                carried.bare_headers.append(header)
        return carried

    def check(self, request: Request, decision: Decision, carried: Carried) -> None:
        """Raise the refusal that says most, if the request may not leave with these headers."""
        if decision.reason is Reason.DENIED_BY_RULE or self._judge.policy.mode == "none":
            raise Refusal(decision)
        bound = [secret for secret, _ in self._judge.rules_for(request.host, request.port).bindings]
        for name in carried.names:
            self._check_in_force(self._secrets[name], request)
            _check_destination(self._secrets[name], request, bound)
        if not decision.allowed:
            raise Refusal(decision)
        for name in carried.names:
            _check_endpoint(self._secrets[name], request, decision)
        for secret in bound:
            for header in secret.headers.intersection(carried.bare_headers) if secret.exclusive else ():
                message = (
                    f"{request}: the {header} header holds a credential that keyless did not issue. "
                    f"Send ${secret.name} in it, or set `exclusive: false` on that secret."
                )
                raise refusal(Reason.FOREIGN_CREDENTIAL, message, secret.origin)

    def swap(self, fields: Fields, carried: Carried) -> Fields:
        swapped = list(fields)
        for position, name in carried.swaps:
            header, value = swapped[position]
            basic = _BASIC.fullmatch(value)
            if basic and not self._placeholder.search(fields[position][1]):
                value = basic[1] + base64.b64encode(self._vault.swap(name, _basic_credentials(value)))
            else:
                value = self._vault.swap(name, value)
            swapped[position] = (header, value)
        return tuple(swapped)

    def _check_in_force(self, secret: Secret, request: Request) -> None:
        judge = self._judge
        if secret.name not in judge.policy.secrets or not secret.usable_in(judge.phase):
            message = f"{request} carries {secret.name}, which is not offered in the {judge.phase} phase."
            raise refusal(Reason.NOT_ALLOWED, message, secret.origin)


def _basic_credentials(value: bytes) -> bytes:
    basic = _BASIC.fullmatch(value)
    try:
        return base64.b64decode(basic[2] + b"==") if basic else b""
    except binascii.Error:
        return b""


def _check_destination(secret: Secret, request: Request, bound: list[Secret]) -> None:
    if not any(secret.name == other.name for other in bound):
        hosts = ", ".join(dict.fromkeys(rule.host.text for rule in secret.to))
        message = f"{request} carries {secret.name}, which may go only to {hosts}."
        raise refusal(Reason.SECRET_MISDIRECTED, message, secret.origin)
    if not request.tls:
        message = f"{request} carries {secret.name} over plain HTTP. Use https://."
        raise refusal(Reason.SECRET_MISDIRECTED, message, secret.origin)


def _check_endpoint(secret: Secret, request: Request, decision: Decision) -> None:
    if secret.name in decision.unsure_secrets:
        raise Refusal(ambiguous(request, secret.origin))
    if secret.name not in decision.secrets:
        message = (
            f"{request} carries {secret.name}, which is bound to other requests on that host. "
            f"To allow it, add {narrow_rule(request)} under that secret's `to`."
        )
        raise refusal(Reason.NOT_ALLOWED, message, secret.origin)
