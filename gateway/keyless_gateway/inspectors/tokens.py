"""Finds the tokens in a response that issues them, and puts placeholders in their stead."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

from keyless_gateway import limits
from keyless_gateway.admission.grants import Case
from keyless_gateway.errors import Refusal, refusal
from keyless_gateway.inspectors.seam import Inspector, Reply, Rewriter
from keyless_policies.decide import may_match
from keyless_policies.model import IssuedSource
from keyless_policies.reasons import Reason

type Keep = Callable[[str, bytes], bytes]  # given a field and its token, it returns the placeholder

_PAIR = re.compile(rb"(^|[?#&])([^=&?#]{1,200})=([^&#]*)")
_FORM = re.compile(rb"[\w.%+\[\]-]+=[^&\s\"'<>]*(&[\w.%+\[\]-]+=[^&\s\"'<>]*)*")
_MOST_TOKENS = 16


def unreadable(why: str) -> Refusal:
    return refusal(Reason.UNSCRUBBABLE, f"The response may hold a token to capture, and {why}.")


class Capture:
    def __init__(self, fields: Collection[str], keep: Keep) -> None:
        self._fields = fields
        self._keep = keep
        self.count = 0

    def in_body(self, body: bytes) -> bytes:
        if not body.strip():
            return body
        if _FORM.fullmatch(body.strip()):
            return self.in_pairs(body.strip())
        before = self.count
        try:
            data = json.loads(body, object_pairs_hook=self._in_object)
            if isinstance(data, dict | list):
                return json.dumps(data).encode() if self.count > before else body
        except (ValueError, RecursionError):
            pass
        raise unreadable("it is neither a JSON object nor a form")

    def in_pairs(self, text: bytes) -> bytes:
        """For a form, or the query and fragment of a URL."""

        def replaced(match: re.Match[bytes]) -> bytes:
            name, value = (
                unquote_to_bytes(part.replace(b"+", b" ")).decode(errors="replace")
                for part in match.group(2, 3)
            )
            if name.lower() not in self._fields or not value:
                return match[0]
            return b"%b%b=%b" % (match[1], match[2], quote_from_bytes(self._token(name, value), "").encode())

        return _PAIR.sub(replaced, text)

    def _in_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            name: self._token(name, value).decode()
            if name.lower() in self._fields and value not in (None, "")
            else value
            for name, value in pairs
        }

    def _token(self, name: str, value: object) -> bytes:
        if not (
            isinstance(value, str)
            and value.isascii()
            and value.isprintable()
            and len(value) <= limits.SECRET_BYTES
        ):
            raise unreadable(f"its {name.lower()} is not one line of plain text")
        self.count += 1
        if self.count > _MOST_TOKENS:
            raise unreadable(f"it holds over {_MOST_TOKENS} of them")
        return self._keep(name.lower(), value.encode())


class _ResponseCapture(Capture):
    most_bytes = limits.TOKEN_RESPONSE_BYTES

    def __init__(self, wanted: frozenset[str], reply: Reply) -> None:
        grant, owners = reply.grant, dict[str, str]()  # by field
        for name, field in sorted(each.split(" ", 1) for each in wanted):
            if field not in owners or {name, name.removesuffix(".tokens")} & {*grant.carried}:
                owners[field] = name
        super().__init__(owners, lambda field, token: reply.keep_token(grant, owners[field], token))
        self._head = reply.head

    def rewrite(self, body: bytes) -> bytes:
        headers = self._head.headers
        headers.fields = tuple(
            (name, self._in_header(name.decode("latin-1"), value)) for name, value in headers.fields
        )
        return (
            b"" if self._head.status_code // 100 == 3 else self.in_body(body)
        )  # a redirect's page repeats its URL

    def _in_header(self, name: str, value: bytes) -> bytes:
        if name.lower() in self._fields and value:
            return self._token(name, value.decode("latin-1"))
        return self.in_pairs(value) if name.lower() == "location" else value


class _Tokens(Inspector):
    name = "capture"
    guards = True

    def wants_response(self, case: Case) -> frozenset[str]:
        """Each field, after the name of the secret whose token it may hold."""
        decision, secrets = case.decision, case.snapshot.policy.secrets
        names = (f"{parent}.tokens" for parent in (*decision.secrets, *decision.unsure_secrets))
        return frozenset(
            f"{name} {field}"
            for name in names
            if name in secrets
            and isinstance(source := secrets[name].source, IssuedSource)
            and _may_issue(name, source, case)
            for field in source.fields
        )

    def rewriter(self, wanted: frozenset[str], reply: Reply) -> Rewriter:
        return _ResponseCapture(wanted, reply)


def _may_issue(name: str, source: IssuedSource, case: Case) -> bool:
    if source.issuers:
        methods = (case.request.method, *case.facts.overrides)
        return any(
            may_match(rule, replace(case.request, method=each)) for rule in source.issuers for each in methods
        )
    is_plain_fetch = case.request.method in ("GET", "HEAD") and not case.facts.overrides
    return not is_plain_fetch or source.parent in case.carried or name in case.carried


TOKENS = _Tokens()
