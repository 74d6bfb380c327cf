"""One generation of all that a verdict rests on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from keyless_policies.addresses import Address
from keyless_policies.decide import Judge, Request
from keyless_policies.hosts import HostPattern
from keyless_policies.model import Policy, Secret
from keyless_policies.proxies import Proxies


class Way(NamedTuple):
    """How a host is reached and trusted. A connection serves only grants for the way that made it."""

    route: tuple[Address, int] | None
    proxies: Proxies
    ca_pem: str | None


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A reload, a new phase and a renewal each make a new one, so they are told apart by identity."""

    judge: Judge
    secrets: Mapping[str, Secret]  # those that have left the policy too
    editions: Mapping[str, int] = field(default_factory=dict)  # a secret's goes up with each new source
    scrubbed_hosts: frozenset[HostPattern] = frozenset()  # all that a secret was ever bound to
    proxies: Proxies = field(default_factory=Proxies)

    @classmethod
    def of(cls, policy: Policy, phase: str | None = None) -> Self:
        """For questions about a policy that is not running. With no phase, every secret counts."""
        return cls(Judge(policy, phase), policy.secrets)

    @property
    def policy(self) -> Policy:
        return self.judge.policy

    def way_to(self, request: Request) -> Way:
        upstream = self.policy.upstream
        return Way(upstream.route(request.host, request.port), self.proxies, upstream.ca_pem)

    def is_scrubbed(self, request: Request) -> bool:
        """On whichever port."""
        return bool(self.judge.rules_for(request.host, request.port).bindings) or any(
            pattern.matches_host(request.host) for pattern in self.scrubbed_hosts
        )
