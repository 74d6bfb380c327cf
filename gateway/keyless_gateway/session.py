"""All that the gateway holds for one sandbox. Sandboxes share none of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Network
from itertools import count

from keyless_certs.authority import Authority
from keyless_gateway import limits
from keyless_gateway.audit.entry import Entry, Kind
from keyless_gateway.audit.writer import AuditLog
from keyless_gateway.errors import refusal
from keyless_gateway.names import DEFAULT_POOL, Names
from keyless_gateway.network import Network, SystemNetwork
from keyless_gateway.secrets.broker import Broker
from keyless_gateway.secrets.vault import Vault
from keyless_policies.decide import Decision, Judge
from keyless_policies.model import Policy
from keyless_policies.reasons import Reason


class Session:
    def __init__(
        self,
        name: str,
        policy: Policy,
        vault: Vault,
        log: AuditLog,
        *,
        network: Network | None = None,
        address_pool: IPv4Network = DEFAULT_POOL,
    ) -> None:
        self.name = name
        self.phase = "main"
        self.vault = vault
        self.log = log
        self.network = network or SystemNetwork()
        self.authority = Authority()
        self.names = Names(address_pool)
        self.judge = Judge(policy)
        self.broker = Broker(vault, self.judge)
        self.exchanges: set[object] = set()
        self._ids = count(1)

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

    @contextmanager
    def admit(self, exchange: object) -> Iterator[None]:
        if len(self.exchanges) >= limits.EXCHANGES:
            raise refusal(Reason.LIMIT_REACHED, f"The sandbox already has {limits.EXCHANGES} requests open.")
        self.exchanges.add(exchange)
        try:
            yield
        finally:
            self.exchanges.remove(exchange)
