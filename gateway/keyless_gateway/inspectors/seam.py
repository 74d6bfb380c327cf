"""What an inspector is asked, and what it is given."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import parse_qsl

from keyless_gateway import limits
from keyless_gateway.admission.facts import Link
from keyless_gateway.admission.grants import Case, Grant
from keyless_gateway.admission.heads import Finder
from keyless_gateway.errors import Refusal, body_too_large, refusal
from keyless_gateway.scrub.codings import decode_whole
from keyless_policies.decide import Request
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from mitmproxy.http import Request as Head, Response

    from keyless_gateway.secrets.sigv4 import Signer

type Watcher = Callable[[bytes], None]  # given each piece of a body, decompressed, before the sandbox is


@dataclass
class Submission:
    """A request as the sandbox sent it."""

    head: "Head"
    body: bytes  # empty, unless an inspector needs it
    find_placeholders: Finder
    placeholder_signer: Callable[[str, bytes], "Signer"]

    @cached_property
    def plain(self) -> bytes:
        try:
            plain = decode_whole(self.head.headers.get("content-encoding", ""), self.body, limits.BODY_BYTES)
        except Refusal:
            raise unreadable("its body does not decompress as gzip, deflate, br or zstd") from None
        if plain is None:
            raise body_too_large()
        return plain

    @property
    def held(self) -> int:
        plain = vars(self).get("plain", self.body)
        return len(self.body) + (0 if plain is self.body else len(plain))

    @property
    def query(self) -> list[tuple[str, str]]:
        """Many servers merge it with the body's fields."""
        return pairs_in(self.head.data.path.partition(b"?")[2])

    def as_json(self) -> Any:
        try:
            return json.loads(self.plain.decode(), object_pairs_hook=_with_no_twins)
        except (ValueError, RecursionError):
            raise unreadable("its body is not JSON in UTF-8, with each key given once") from None


@dataclass(frozen=True)
class Reply:
    """A response's head, and where findings in the response go."""

    grant: Grant  # the one that the request was sent with
    head: "Response"
    is_private: bool  # it came from a private address
    keep_token: Callable[[Grant, str, bytes], bytes]  # given its secret's name, it returns the placeholder
    keep_link: Callable[[Request, Link], None]


class Rewriter(Protocol):
    """Gets a whole response, before any of it is scrubbed or passed on."""

    most_bytes: int
    count: int  # of the values that it has taken out

    def rewrite(self, body: bytes) -> bytes:
        """The body is decompressed. The reply's head may be changed too."""


class Inspector:
    """What it cannot read, or could read in two ways, it refuses by raising Refusal."""

    name: str  # the key of its facts, and of the rules' condition on them
    guards = False  # whether a response that it has not seen could hold a credential

    def wants_request(self, case: Case) -> bool:
        return self.name in case.decision.unread

    def needs_body(self, case: Case, head: "Head") -> bool:
        return True

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        raise NotImplementedError

    def recordable(self, named: frozenset[str], found: frozenset[str]) -> frozenset[str]:
        """What the log may say of its facts, given those that the host's rules name. Bodies are not recorded."""
        return found & named

    def wants_response(self, case: Case) -> frozenset[str]:
        """What to look for, or nothing."""
        return frozenset()

    def rewriter(self, wanted: frozenset[str], reply: Reply) -> Rewriter | None:
        return None

    def watcher(self, wanted: frozenset[str], reply: Reply) -> Watcher | None:
        """Called with the head that the sandbox will get."""
        return None


def pairs_in(form: bytes) -> list[tuple[str, str]]:
    """Some servers split at a semicolon too."""
    text, parse = form.decode("latin-1"), partial(parse_qsl, max_num_fields=limits.FORM_FIELDS)
    try:
        return parse(text, keep_blank_values=True) + (parse(text.replace(";", "&")) if ";" in text else [])
    except ValueError:
        raise unreadable(f"it has over {limits.FORM_FIELDS} fields") from None


def unreadable(why: str) -> Refusal:
    return refusal(Reason.BAD_REQUEST, f"The request has to be read to be judged, and {why}.")


def _with_no_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError
    return fields
