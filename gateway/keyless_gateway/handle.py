"""How the orchestrator holds a session. Only data, streams and sockets cross it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, NamedTuple

import trio

from keyless_gateway import server
from keyless_gateway.audit.chain import signing_key
from keyless_gateway.audit.writer import AuditLog
from keyless_gateway.capturing import Captures
from keyless_gateway.carrying import carry_in
from keyless_gateway.ledger import Ledger
from keyless_gateway.names import DEFAULT_POOL
from keyless_gateway.network import Network, SystemNetwork
from keyless_gateway.programs import Socket
from keyless_gateway.secrets.redactor import Redactor
from keyless_gateway.secrets.vault import Vault
from keyless_gateway.session import Session, about_policy
from keyless_gateway.streams import ByteStream
from keyless_policies.decide import Judge
from keyless_policies.model import Policy
from keyless_policies.proxies import Proxies


@dataclass(frozen=True)
class Recording:
    """Where a session's audit log goes."""

    path: Path
    keys: Path  # the folder of the signing key
    most_bytes: int
    sandbox: str  # its name in each row
    about: Mapping[str, object]  # for the first record
    capture: Path | None = None  # for heads and bodies, if they are to be kept


class LogStatus(NamedTuple):
    path: Path
    failures: int  # records that could not be written
    is_full: bool


class SessionHandle:
    """One sandbox's gateway. It serves nothing until it has a log, and `close` seals that."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def policy(self) -> Policy:
        return self._session.snapshot.policy

    @property
    def authority_pem(self) -> bytes:
        return self._session.authority.pem

    @property
    def redactor(self) -> Redactor:
        return self._session.vault.redactor

    @property
    def placeholders(self) -> dict[str, str]:
        """By variable, also of secrets that have left the policy."""
        return self._session.vault.placeholders()

    @property
    def variables(self) -> dict[str, str]:
        """The placeholders that a sandbox under the current policy has in its environment."""
        return self._session.vault.placeholders(in_force=True)

    @property
    def log(self) -> LogStatus:
        log = self._session.log
        return LogStatus(log.path, log.failures, log.is_full)

    @property
    def last_active(self) -> float:
        """On trio's clock. It is now, while a request is open."""
        return trio.current_time() if self._session.passages else self._session.last_active

    def start_log(self, recording: Recording) -> None:
        about = {**recording.about, **about_policy(self.policy)}
        log = AuditLog(recording.path, about, signing_key(recording.keys), recording.most_bytes)
        self._session.record_to(log, recording.sandbox)
        if recording.capture:
            self._session.captures = Captures(recording.capture, recording.most_bytes, self.redactor)

    def note(self, event: str, **details: object) -> None:
        """Records something that is not traffic. Raises AuditError."""
        self._session.log.note(event, **details)

    async def set_policy(self, policy: Policy, environ: Mapping[str, str], phase: str | None = None) -> None:
        """It applies to what is already open too. If a secret cannot be read, the old policy stays."""
        await self._session.set_policy(policy, environ, phase)

    async def serve(self, wire: server.Wire) -> None:
        """Runs until cancelled."""
        await server.serve(wire, self._session)

    async def serve_proxy(self, accept: Callable[[], Awaitable[ByteStream]], token: str) -> None:
        """As an explicit proxy, for clients that have the token. Runs until cancelled."""
        from keyless_gateway.proxy import serve_proxy  # see load_protocols

        await serve_proxy(accept, self._session, token)

    async def carry_in(
        self, visitor: ByteStream, connect: Callable[[], Awaitable[ByteStream]], port: int, host_port: int
    ) -> None:
        """A connection to a published port. `connect` gives its other end, or raises Broken."""
        await carry_in(self._session, visitor, connect, port, host_port)

    def name_programs(self, identify: Callable[[Socket], Awaitable[str]]) -> None:
        """It gives the name of the program that holds a socket, or nothing. No request waits for it."""
        self._session.programs.identify = identify

    def take_questions(self, patience: float, on_ask: Callable[[dict[str, Any]], None]) -> None:
        """`on_ask` is told of each new one, and must not wait."""
        self._session.desk.patience, self._session.desk.on_ask = patience, on_ask

    def asks(self) -> list[dict[str, Any]]:
        return self._session.desk.waiting()

    def answer(self, ask: str, *, allows: bool, always: bool, by: str) -> bool:
        """False if no such question waits. Raises AuditError."""
        return self._session.desk.answer(ask, allows=allows, always=always, by=by)

    async def until_a_budget_refuses(self) -> str:
        """Returns what the request was told."""
        await self._session.budgets.refusals.park()
        return self._session.budgets.last_refusal

    def keep_inside(self, names: Iterable[str]) -> None:
        """From now on they resolve to the sandbox's own loopback."""
        self._session.names.inside |= {*names}

    def close(self) -> None:
        self._session.log.close()


async def open_session(
    policy: Policy,
    environ: Mapping[str, str],
    *,
    host_variables: Mapping[str, str],
    phase: str = "main",
    placeholders: Mapping[str, str] | None = None,
    address_pool: IPv4Network = DEFAULT_POOL,
    network: Network | None = None,
    ledger: Path | None = None,
) -> SessionHandle:
    """Secrets are read from `environ`, and a company's proxy from `host_variables`. Raises SecretError.

    `ledger` is a file that keeps what it has used of its limits, for the next session.
    """
    session = Session(
        Vault(placeholders), network or SystemNetwork(), address_pool, host_variables, Ledger(ledger)
    )
    await session.set_policy(policy, environ, phase)
    return SessionHandle(session)


async def read_redactor(policy: Policy, environ: Mapping[str, str]) -> tuple[Redactor, list[str]]:
    """For where there is no sandbox. It knows the secrets that can be read, and the list says why not the others."""
    found, problems = await (vault := Vault()).read(policy, environ)
    vault.install(Judge(policy), Proxies(), found, environ)
    return vault.redactor, problems
