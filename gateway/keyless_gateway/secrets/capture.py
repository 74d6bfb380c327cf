"""Finds the tokens in a response that issues them, and puts placeholders in their stead. No I/O."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

from keyless_gateway import limits
from keyless_gateway.errors import Refusal, refusal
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

        def replace(match: re.Match[bytes]) -> bytes:
            name, value = (
                unquote_to_bytes(part.replace(b"+", b" ")).decode(errors="replace")
                for part in match.group(2, 3)
            )
            if name.lower() not in self._fields or not value:
                return match[0]
            return b"%b%b=%b" % (match[1], match[2], quote_from_bytes(self._token(name, value), "").encode())

        return _PAIR.sub(replace, text)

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
