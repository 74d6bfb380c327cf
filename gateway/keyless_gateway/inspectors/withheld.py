"""Takes the fields that a rule names under `withhold` out of JSON responses."""

import json
import re

from keyless_gateway import limits
from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Reply, Rewriter
from keyless_gateway.scrub.codings import unscrubbable

_JSON = re.compile("json|javascript|event-stream")  # a callback in the query makes a script of JSON
_OPENS_AS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")


class _Blanker:
    most_bytes = limits.MESSAGE_BYTES

    def __init__(self, fields: frozenset[str], *, is_json: bool) -> None:
        names = "|".join(re.escape(field.encode().decode("latin-1")) for field in sorted(fields))
        self._field = re.compile(rf'"(?:{names})"\s*:\s*')
        self._is_json = is_json
        self.count = 0

    def rewrite(self, body: bytes) -> bytes:
        if not (self._is_json or _OPENS_AS_JSON.match(body)):
            return body
        text, pieces, position, decoder = body.decode("latin-1"), [], 0, json.JSONDecoder(strict=False)
        while field := self._field.search(text, position):
            pieces.append(text[position : field.end()])
            try:
                value, position = decoder.raw_decode(text, field.end())
            except (ValueError, RecursionError):
                raise unscrubbable("a field to withhold has no JSON value") from None
            pieces.append('""' if isinstance(value, str) else "null")
            self.count += value not in (None, "")
        return "".join([*pieces, text[position:]]).encode("latin-1")


class _Withheld(Inspector):
    name = "withhold"
    guards = True

    def wants_response(self, case: Case) -> frozenset[str]:
        return case.decision.withheld

    def rewriter(self, wanted: frozenset[str], reply: Reply) -> Rewriter | None:
        kind = reply.head.headers.get("content-type", "json").lower()
        is_json = bool(_JSON.search(kind))
        return _Blanker(wanted, is_json=is_json) if is_json or kind.startswith("text/") else None


WITHHELD = _Withheld()
