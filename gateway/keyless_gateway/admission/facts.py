"""What is known of a request beside its URL. None of it depends on the policy, so a reload leaves it true."""

from dataclasses import dataclass
from typing import NamedTuple

from keyless_policies.addresses import Address
from keyless_policies.decide import Request
from keyless_policies.model import Findings

SENT = "sent"  # the place of a secret that is known only to have gone with the request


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
