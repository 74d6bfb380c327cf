"""Takes the fields that a rule names under `withhold` out of JSON responses."""

import re

from keyless_gateway import limits
from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Reply, Rewriter

_JSON = re.compile("json|javascript", re.IGNORECASE)  # a callback in the query makes a script of JSON


class _Blanker:
    most_bytes = limits.MESSAGE_BYTES

    def __init__(self, fields: frozenset[str]) -> None:
        names = "|".join(map(re.escape, sorted(fields)))
        self._field = re.compile(rf'("(?:{names})"\s*:\s*)"(?:[^"\\]|\\.)++"'.encode())
        self.count = 0

    def rewrite(self, body: bytes) -> bytes:
        body, self.count = self._field.subn(rb'\1""', body)
        return body


class _Withheld(Inspector):
    name = "withhold"
    guards = True

    def wants_response(self, case: Case) -> frozenset[str]:
        return case.decision.withheld

    def rewriter(self, wanted: frozenset[str], reply: Reply) -> Rewriter | None:
        return _Blanker(wanted) if _JSON.search(reply.head.headers.get("content-type", "json")) else None


WITHHELD = _Withheld()
