"""All that the gateway holds for one sandbox. Sandboxes share none of it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from ipaddress import IPv4Network
from itertools import count

import trio

from keyless_certs.authority import Authority
from keyless_gateway import limits
from keyless_gateway.audit.entry import Entry, Kind
from keyless_gateway.audit.writer import AuditLog
from keyless_gateway.errors import AuditError, Refusal, SecretError, fault, refusal
from keyless_gateway.links import Links
from keyless_gateway.names import DEFAULT_POOL, Names
from keyless_gateway.network import Network, SystemNetwork
from keyless_gateway.quotas import Quotas
from keyless_gateway.secrets.broker import Broker
from keyless_gateway.secrets.vault import Vault
from keyless_policies.decide import Decision, Judge
from keyless_policies.model import Policy
from keyless_policies.proxies import Proxies
from keyless_policies.reasons import Reason


class Traffic(ABC):
    """A request or a tunnel that is open. Its work runs in `scope`, and then raises `revoked` if that is set."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.revoked: Refusal | None = None

    def judge_again(self) -> None:
        try:
            self.check_still_allowed()
        except Exception as error:
            self.revoked = error if isinstance(error, Refusal) else Refusal(fault(error))
            self.scope.cancel()

    @abstractmethod
    def check_still_allowed(self) -> None:
        """Raises Refusal, unless the policy now in force allows it."""


class Session:
    def __init__(
        self,
        name: str,
        policy: Policy,
        vault: Vault,
        log: AuditLog,
        *,
        phase: str = "main",
        network: Network | None = None,
        address_pool: IPv4Network = DEFAULT_POOL,
    ) -> None:
        self.name = name
        self.phase = phase
        self.vault = vault
        self.log = log
        self.network = network or SystemNetwork()
        self.authority = Authority()
        self.proxies = Proxies.of(policy.upstream, os.environ)
        self.quotas = Quotas()
        self.links = Links()
        self.names = Names(address_pool)
        self.judge = Judge(policy, phase)
        self.broker = Broker(vault, self.judge)
        self.exchanges: set[Traffic] = set()
        self.last_active = trio.current_time()
        self._ids = count(1)
        self._changing = trio.StrictFIFOLock()

    async def set_policy(self, policy: Policy, environ: Mapping[str, str], phase: str | None = None) -> None:
        """It applies to what is already open too. If a secret cannot be read, the old policy stays."""
        async with self._changing:
            proxies = Proxies.of(policy.upstream, os.environ)
            await self.vault.load(policy.secrets.values(), environ)
            self.phase, self.proxies = phase or self.phase, proxies
            self.judge = Judge(policy, self.phase)
            self.broker = Broker(self.vault, self.judge)
            with suppress(
                AuditError
            ):  # nothing leaves while the log is full, and a tighter policy must apply
                self.log.note("policy", phase=self.phase, **about_policy(policy))
            for traffic in list(self.exchanges):
                traffic.judge_again()

    def entry(self, kind: Kind, host: str, port: int | None) -> Entry:
        whose = {"id": next(self._ids), "sandbox": self.name, "phase": self.phase}
        return Entry(self.log, self.vault.redact, **whose, kind=kind, host=host, port=port)

    def record(
        self, kind: Kind, host: str, port: int | None, decision: Decision, status: int | None = None
    ) -> None:
        """Record a refusal that no exchange owns."""
        entry = self.entry(kind, host, port)
        entry.decided(decision)
        entry.status = status
        entry.end_if_possible()

    async def refresh(self, names: Iterable[str], entry: Entry) -> None:
        for name in names:
            try:
                await self.vault.refresh(name)
            except SecretError as error:
                entry.set(detail=str(error))
                raise refusal(Reason.SECRET_UNAVAILABLE, f"The host could not renew {name}.") from None

    @contextmanager
    def admit(self, exchange: Traffic) -> Iterator[None]:
        if len(self.exchanges) >= limits.EXCHANGES:
            raise refusal(Reason.LIMIT_REACHED, f"The sandbox already has {limits.EXCHANGES} requests open.")
        self.exchanges.add(exchange)
        try:
            yield
        finally:
            self.exchanges.remove(exchange)
            self.last_active = trio.current_time()


def about_policy(policy: Policy) -> dict[str, object]:
    """What the log says of a policy."""
    return {
        "policy": policy.path and str(policy.path),
        "files": {str(each.path): each.digest for each in policy.inputs},
        "flags": policy.flags and asdict(policy.flags),
        "mode": policy.mode,
        "secrets": list(policy.secrets),
    }
