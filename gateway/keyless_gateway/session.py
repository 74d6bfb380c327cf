"""All that the gateway holds for one sandbox. Sandboxes share none of it."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from ipaddress import IPv4Network
from itertools import count
from typing import TYPE_CHECKING

import trio

from keyless_certs.authority import Authority
from keyless_gateway.admission.snapshot import Snapshot
from keyless_gateway.asking import Desk
from keyless_gateway.audit.entry import Entry, Kind
from keyless_gateway.audit.writer import AuditLog
from keyless_gateway.budgets import Budgets
from keyless_gateway.capturing import Captures
from keyless_gateway.errors import AuditError, SecretError
from keyless_gateway.ledger import Ledger
from keyless_gateway.links import Links
from keyless_gateway.names import Names
from keyless_gateway.network import Network
from keyless_gateway.programs import CLAIM, Programs
from keyless_gateway.quotas import Quotas
from keyless_gateway.secrets.renewals import Renewals
from keyless_gateway.secrets.vault import Vault
from keyless_policies.decide import Decision, Judge
from keyless_policies.model import Policy
from keyless_policies.proxies import Proxies

if TYPE_CHECKING:
    from keyless_gateway.passage import Passage


class Session:
    def __init__(
        self,
        vault: Vault,
        network: Network,
        pool: IPv4Network,
        host_variables: Mapping[str, str],
        ledger: Ledger,
    ) -> None:
        self.name = ""
        self.vault = vault
        self.network = network
        self.authority = Authority()
        self.quotas = Quotas(ledger)
        self.budgets = Budgets(ledger)
        self.desk = Desk(self)
        self.programs = Programs()
        self.captures: Captures | None = None
        self.links = Links()
        self.names = Names(pool)
        self.passages: set[Passage] = set()
        self.last_active = trio.current_time()
        self.renewals: Renewals | None = None  # while it serves
        self._log: AuditLog | None = None
        self._host_variables = host_variables
        self._ids = count(1)
        self._changing = trio.StrictFIFOLock()

    @property
    def snapshot(self) -> Snapshot:
        return self.vault.snapshot

    @property
    def log(self) -> AuditLog:
        if not self._log:
            raise AuditError("this session has no audit log yet")
        return self._log

    def record_to(self, log: AuditLog, name: str) -> None:
        self._log, self.name = log, name

    async def set_policy(self, policy: Policy, environ: Mapping[str, str], phase: str | None = None) -> None:
        """It applies to what is already open too. If a secret cannot be read, the old policy stays."""
        async with self._changing:
            proxies = Proxies.of(policy.upstream, self._host_variables)
            found, problems = await self.vault.read(policy, environ)
            if problems:
                raise SecretError("\n".join(problems))
            phase = phase or self.snapshot.judge.phase
            self.vault.install(Judge(policy, phase), proxies, found, environ)
            with suppress(
                AuditError
            ):  # nothing leaves while the log is full, and a tighter policy must apply
                self.log.note("policy", phase=phase, **about_policy(policy))
            if self.renewals:
                self.renewals.give_up_outdated()
            self.budgets.changed.unpark_all()
            for passage in list(self.passages):
                passage.judge_again()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[trio.Nursery]:
        """The nursery of all that it does for its sandbox."""
        async with trio.open_nursery() as nursery:
            self.renewals = Renewals(self.vault, nursery)
            yield nursery

    def entry(self, kind: Kind, host: str, port: int | None) -> Entry:
        whose = {"id": next(self._ids), "sandbox": self.name, "phase": self.snapshot.judge.phase}
        return Entry(
            self.log, self.vault.redactor.text, CLAIM.get(), **whose, kind=kind, host=host, port=port
        )

    def record(
        self, kind: Kind, host: str, port: int | None, decision: Decision, status: int | None = None
    ) -> None:
        """Record a refusal that no exchange owns."""
        entry = self.entry(kind, host, port)
        entry.decided(decision)
        entry.status = status
        entry.end_if_possible()


def about_policy(policy: Policy) -> dict[str, object]:
    """What the log says of a policy."""
    return {
        "policy": policy.path and str(policy.path),
        "files": {str(each.path): each.digest for each in policy.inputs},
        "flags": policy.flags and asdict(policy.flags),
        "mode": policy.mode,
        "secrets": list(policy.secrets),
    }
