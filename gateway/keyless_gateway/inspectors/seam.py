"""What an inspector is asked, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import parse_qsl

import jiter

from keyless_gateway import limits
from keyless_gateway.admission.facts import Facts, Link
from keyless_gateway.admission.grants import Case, Grant
from keyless_gateway.admission.heads import Finder
from keyless_gateway.errors import Refusal, body_too_large, refusal
from keyless_gateway.scrub.codings import decode_whole
from keyless_policies.decide import Request
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from mitmproxy.http import Request as Head, Response

    from keyless_gateway.secrets.sigv4 import Signer

type Watcher = Callable[[bytes], object]  # given each piece of a body, decompressed, before the sandbox is
type Enough = Callable[[bytearray], bool]  # given all of a body that has come so far


@dataclass
class Submission:
    """A request as the sandbox sent it."""

    head: "Head"
    body: bytes  # empty, unless an inspector needs it
    find_placeholders: Finder
    placeholder_signer: Callable[[str, bytes], "Signer"]
    most_bytes: int = limits.BODY_BYTES
    start: bytes = b""  # of the body, decompressed, for an inspector that needs no more

    @cached_property
    def plain(self) -> bytes:
        try:
            plain = decode_whole(self.head.headers.get("content-encoding", ""), self.body, self.most_bytes)
        except Refusal:
            raise unreadable("its body does not decompress as gzip, deflate, br or zstd") from None
        if plain is None:
            raise body_too_large(self.most_bytes)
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
        return parse_json(self.plain)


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


class Editor(Protocol):
    """Changes a response as it streams, decompressed, before it is scrubbed."""

    def feed(self, piece: bytes) -> bytes: ...

    def finish(self) -> bytes: ...


class Inspector:
    """What it cannot read, or could read in two ways, it refuses by raising Refusal."""

    name: str  # the key of its facts, and of the rules' condition on them
    judges = False  # whether a request that it has not read could get round a rule
    most_bytes = limits.BODY_BYTES
    guards = False  # whether a response that it has not seen could hold a credential

    def wants_request(self, case: Case) -> bool:
        return self.name in case.decision.unread

    def needs_body(self, case: Case, head: "Head") -> bool:
        return True

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        raise NotImplementedError

    def start_needed(self, case: Case) -> Enough | None:
        """For one that needs no whole body: says when enough of it has come."""
        return None

    def facts_from(self, case: Case, submission: Submission, facts: Facts) -> Facts:
        return self.with_found(facts, self.read_request(case, submission))

    def with_found(self, facts: Facts, found: frozenset[str]) -> Facts:
        return replace(facts, found=(*facts.found, (self.name, found)))

    def row_fields(self, named: frozenset[str] | None, facts: Facts) -> dict[str, object]:
        """`named` is what the host's rules name, if any has this key."""
        found = dict(facts.found)[self.name]
        return {} if named is None else {self.name: sorted(self.recordable(named, found))}

    def recordable(self, named: frozenset[str], found: frozenset[str]) -> frozenset[str]:
        """What the log may say of its facts, given those that the host's rules name. Bodies are not recorded."""
        return found & named

    def wants_response(self, case: Case) -> frozenset[str]:
        """What to look for, or nothing."""
        return frozenset()

    def rewriter(self, wanted: frozenset[str], reply: Reply) -> Rewriter | None:
        return None

    def editor(self, wanted: frozenset[str], reply: Reply) -> Editor | None:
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


def parse_json(text: bytes) -> Any:
    if len(text) > limits.JSON_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
        raise unreadable(f"its body has over {limits.JSON_VALUES} commas and brackets")
    try:
        return jiter.from_json(text, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError:
        raise unreadable("its body is not JSON in UTF-8, with each key given once") from None
