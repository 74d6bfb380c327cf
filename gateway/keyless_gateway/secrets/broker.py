"""Finds placeholders in a request's head, judges where they are going, and swaps them."""

import base64
import binascii
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from keyless_gateway.errors import Refusal, refusal
from keyless_gateway.secrets import escapes
from keyless_gateway.secrets.vault import Vault
from keyless_policies.decide import Decision, Judge, Request, ambiguous, narrow_rule
from keyless_policies.model import IssuedSource, Secret
from keyless_policies.reasons import Reason

type Fields = Sequence[tuple[bytes, bytes]]

_PRESIGNED = re.compile(r"[?&](X-Amz-Credential|AWSAccessKeyId)=", re.IGNORECASE)
_BASIC = re.compile(rb"(basic[ \t]+)([A-Za-z0-9+/]+)={0,2}", re.IGNORECASE)


@dataclass
class Carried:
    """The placeholders in a request."""

    swaps: list[tuple[int, str]] = field(default_factory=list)  # the header's position, the secret's name
    elsewhere: set[tuple[str, str]] = field(default_factory=set)  # the place, the secret's name
    unswapped: list[tuple[str, str]] = field(default_factory=list)  # the secret's name, the header's
    bare_headers: list[str] = field(default_factory=list)  # those with a value but no placeholder to swap

    @property
    def names(self) -> list[str]:
        return sorted({name for _, name in (*self.swaps, *self.elsewhere)})


class Broker:
    def __init__(self, vault: Vault, judge: Judge) -> None:
        self._vault = vault
        self._judge = judge

    def find(self, fields: Fields, target: bytes) -> Carried:
        carried, vault = Carried(), self._vault
        for position, (raw_name, value) in enumerate(fields):
            header, swaps = raw_name.decode().lower(), len(carried.swaps)
            for name in vault.placeholders_in(value) or vault.placeholders_in(_basic_credentials(value)):
                secret = vault.secret(name)
                if header in secret.headers and "header" in secret.places:
                    carried.swaps.append((position, name))
                else:
                    carried.unswapped.append((name, header))
            if value and len(carried.swaps) == swaps:
                carried.bare_headers.append(header)
        for place, text in zip(("path", "query"), target.partition(b"?")[::2], strict=True):
            for name in vault.placeholders_in(text):
                if place in vault.secret(name).places or vault.secret(name).signs:
                    carried.elsewhere.add((place, name))
                else:
                    carried.unswapped.append((name, f"({place})"))
        return carried

    def swappable(self, place: str, decision: Decision) -> list[str]:
        """The secrets that opted in to that place, and that the request may carry."""
        return [name for name in decision.secrets if _may_swap(self._vault.secret(name), place, decision)]

    def check(self, request: Request, decision: Decision, carried: Carried) -> None:
        """Raise the refusal that says most, if the request may not leave with these placeholders."""
        if decision.reason is Reason.DENIED_BY_RULE or self._judge.policy.mode == "none":
            raise Refusal(decision)
        bound = [secret for secret, _ in self._judge.rules_for(request.host, request.port).bindings]
        secrets = [self._vault.secret(name) for name in carried.names]
        for secret in secrets:
            self._check_in_force(secret, request)
            _check_destination(secret, request, bound)
        if not decision.allowed:
            raise Refusal(decision)
        for secret in secrets:
            _check_endpoint(secret, request, decision)
        for secret in bound:
            if secret.exclusive and (foreign := _foreign_credential(secret, request, carried)):
                ours = f"${secret.variables[0]}" if secret.variables else "a token that keyless captured"
                message = (
                    f"{request}: {foreign} holds a credential that keyless did not issue. "
                    f"Send {ours} in it, or set `exclusive: false` on that secret."
                )
                raise refusal(Reason.FOREIGN_CREDENTIAL, message, secret.origin)

    def swap(self, fields: Fields, carried: Carried) -> Fields:
        swapped = list(fields)
        for position, name in carried.swaps:
            header, value = swapped[position]
            basic = _BASIC.fullmatch(value)
            if basic and not self._vault.placeholders_in(fields[position][1]):
                value = basic[1] + base64.b64encode(self._vault.swap(name, _basic_credentials(value)))
            else:
                value = self._vault.swap(name, value)
            swapped[position] = (header, value)
        return tuple(swapped)

    def swap_target(self, target: bytes, carried: Carried, decision: Decision) -> bytes:
        path, mark, query = target.partition(b"?")
        for place, name in carried.elsewhere:
            if place == "path" and name in self.swappable(place, decision):
                path = self._vault.swap(name, path, escapes.for_path)
            elif place == "query" and name in self.swappable(place, decision):
                query = self._vault.swap(name, query, escapes.for_query)
        return path + mark + query

    def _check_in_force(self, secret: Secret, request: Request) -> None:
        judge = self._judge
        if secret.name not in judge.policy.secrets or not secret.usable_in(judge.phase):
            message = f"{request} carries {secret.name}, which is not offered in the {judge.phase} phase."
            raise refusal(Reason.NOT_ALLOWED, message, secret.origin)


def _may_swap(secret: Secret, place: str, decision: Decision) -> bool:
    source = secret.source
    if (
        isinstance(source, IssuedSource)
        and source.only_headers_elsewhere
        and source.parent not in decision.secrets
    ):
        return False
    return place in secret.places


def _foreign_credential(secret: Secret, request: Request, carried: Carried) -> str | None:
    for header in secret.headers.intersection(carried.bare_headers):
        return f"the {header} header"
    is_upload = secret.signs and request.method not in ("GET", "HEAD") and not carried.elsewhere
    return "the query" if is_upload and _PRESIGNED.search(request.path) else None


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
