"""What an allowed request may do, exactly."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from keyless_gateway.admission.facts import Facts, Link, Question, Sighting
from keyless_gateway.admission.snapshot import Snapshot, Way
from keyless_policies.decide import Decision, Request
from keyless_policies.model import Budget, IssuedSource, Rule

if TYPE_CHECKING:
    from keyless_gateway.inspectors.seam import Inspector


class Charge(NamedTuple):
    """One count against a rule's `limit`."""

    rule: Rule
    secret: str | None  # if the rule is one of its bindings

    @property
    def counter(self) -> str:
        """By what the rule matches, so that loading the policy again forgives nothing."""
        rule, host = self.rule, self.rule.host
        place = [host.name, host.below, str(host.network), host.ports and sorted(host.ports)]
        conditions = [(key, sorted(values)) for key, values in rule.conditions]
        paths = sorted(path.text for path in rule.paths or ())
        return json.dumps([self.secret, place, sorted(rule.methods or ()), paths, rule.protocol, conditions])


class Purse(NamedTuple):
    """A budget that a request is charged to."""

    owner: str  # a secret, or the sandbox
    budget: Budget
    origin: str


@dataclass(frozen=True)
class Case:
    """A request that the rules allow, as inspectors are asked about it."""

    snapshot: Snapshot
    request: Request
    facts: Facts
    decision: Decision
    carried: tuple[str, ...]  # the secrets that go with it
    api: str | None  # the model API that it goes to

    def swappable(self, place: str) -> frozenset[str]:
        """The secrets that may go with it, and that have opted in to that place."""
        return frozenset(name for name in self.decision.secrets if self.may_swap(name, place))

    def may_swap(self, name: str, place: str) -> bool:
        secret, bound = self.snapshot.secrets[name], self.decision.secrets
        source = secret.source
        if place != "header" and isinstance(source, IssuedSource) and source.only_headers_elsewhere:
            return name in bound and place in secret.places and source.parent in bound
        return name in bound and place in secret.places


@dataclass(frozen=True)
class Grant(Case):
    """It holds only while its snapshot is the current one. After that it is derived again, never patched."""

    way: Way
    swaps: tuple[Sighting, ...]
    charges: tuple[Charge, ...]
    link: Link | None  # if that is what allows it
    is_scrubbed: bool
    unread: tuple["Inspector", ...]  # while there are any, it is a promise and unwraps nothing
    watching: tuple[tuple["Inspector", frozenset[str]], ...]  # each with what it looks for in the response
    question: Question | None  # while there is one, it is a promise too
    purses: tuple[Purse, ...]
