"""What is known of a request beside its URL. None of it depends on the policy, so a reload leaves it true."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyless_policies.addresses import Address
from keyless_policies.decide import Request
from keyless_policies.model import Findings

SENT = "sent"  # the place of a secret that is known only to have gone with the request
UNREADABLE = "\0"  # starts the one finding of an inspector that could not read a request, and says why


class Sighting(NamedTuple):
    """A placeholder in a request."""

    secret: str
    place: str  # as under a secret's `in`, or SENT
    header: str = ""


class Field(NamedTuple):
    """A header that has a value."""

    header: str
    secrets: tuple[str, ...] = ()  # whose placeholders it holds
    strangers: tuple[str, ...] = ()  # what stands beside those, and could be a credential too


class Link(NamedTuple):
    """An earlier response pointed to this request's URL."""

    source: Request  # the request that a rule allowed, at the start of the chain
    kind: str  # what that rule had to `follow`
    private: bool  # the response itself came from a private address


class Fetch(NamedTuple):
    """A host that a model's provider is asked to contact."""

    kind: Literal["url", "server", "domain", "anywhere"]
    target: str  # for `anywhere`, what asks for that


@dataclass(frozen=True)
class ModelCall:
    """A request to a model API, or one message on its WebSocket."""

    cost: Literal["none", "tokens", "unknown"] = "tokens"
    models: tuple[str, ...] = ()  # the one that answers first, then any that may help or stand in
    fetches: tuple[Fetch, ...] = ()
    most_input: int | None = 0  # None if the provider adds input of its own, such as an earlier response
    most_output: int | None = None  # of each answer
    answers: int = 1
    tier: tuple[tuple[str, str], ...] = ()  # settings that change the price
    hides_usage: bool = False  # it is a stream of chat that has not asked for it


class Question(NamedTuple):
    """What someone is asked about. Requests with the same one are repeats."""

    method: str
    host: str
    port: int
    path: str
    secrets: tuple[str, ...]
    refs: tuple[str, ...]
    tools: tuple[str, ...]
    content: str


@dataclass(frozen=True)
class Facts:
    sightings: tuple[Sighting, ...] = ()
    fields: tuple[Field, ...] = ()
    overrides: tuple[str, ...] = ()  # methods that a header asks the server to act on
    has_body: bool = False
    is_upgrade: bool = False
    content_type: str = ""
    links: tuple[Link, ...] = ()
    found: Findings = ()  # by the inspector that has read it
    addresses: tuple[Address, ...] = ()
    is_private: bool = False  # though no address is known
    is_mcp: bool = False  # by its headers
    content: str = ""  # tells one body from another, as far as is known
    rpc_id: str | int | None = None
    push_capabilities: frozenset[str] = frozenset()
    call: ModelCall | None = None
    answered: Question | None = None  # someone has allowed this
