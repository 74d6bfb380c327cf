"""Sets up a run's gateway session, and keeps its policy current. Sandboxes and `keyless gateway` share this."""

import getpass
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import trio

from keyless.host import runs
from keyless.host.background import Background, open_background
from keyless.host.registries import Resolved
from keyless.sandbox.reloading import reload_when_saved
from keyless.spec.ask import Ask, OnAsk
from keyless.spec.plan import Plan
from keyless.workspaces import acceptance
from keyless_gateway import AuditError, SessionHandle, open_session
from keyless_policies.additions import Addition, allowing, with_additions
from keyless_policies.apis import with_controls
from keyless_policies.coverage import check_bindings
from keyless_policies.model import Policy

type Resolver = Callable[[Policy], Awaitable[Resolved]]


@dataclass
class Egress:
    plan: Plan
    session: SessionHandle
    asked_policy: Policy  # the one in force has its registries' rules too, and may have lost a `ttl`
    resolved: Resolved
    _writable: Sequence[Path]
    _warn: Callable[[str], None]
    run_id: str = ""
    on_change: Callable[[], Awaitable[None]] | None = None
    _changing: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)
    _resolve: Resolver | None = None
    _added: Sequence[Addition] = ()  # by `keyless allow`

    @classmethod
    async def prepare(cls, plan: Plan, writable: Sequence[Path], warn: Callable[[str], None]) -> Self:
        """Reads the secrets, so that all else can be searched for them. `writable` is what the sandbox can change."""
        policy = acceptance.enforceable(plan.policy, plan.settings, writable, warn)
        session = await open_session(
            policy,
            plan.secret_variables,
            host_variables=plan.host_variables,
            phase=plan.phase,
            placeholders=plan.placeholders,
            address_pool=plan.settings.address_pool,
            ledger=plan.store / "counts.json" if plan.store and plan.name is not None else None,
        )
        return cls(plan, session, plan.policy, Resolved(policy), writable, warn)

    @asynccontextmanager
    async def recording(self, resolve: Resolver, about: Mapping[str, object]) -> AsyncIterator[None]:
        """Within this the run has a log, its session can serve, and saving its policy changes it."""
        plan, session = self.plan, self.session
        self._resolve, self.resolved = resolve, await resolve(self._in_force(session.policy, ()))
        if self.resolved.policy is not session.policy:
            await session.set_policy(self.resolved.policy, plan.secret_variables)
        self.run_id = runs.new_run_id()
        name = self.run_id if plan.name is None else plan.name[:128]
        session.start_log(runs.recording(plan.settings, self.run_id, plan.audit, name, about))
        with closing(session):
            runs.link_log(plan.settings, self.run_id, session.log.path)
            async with open_background() as background:
                session.take_questions(plan.settings.ask_timeout, partial(self._tell_of, background))
                background.start(
                    reload_when_saved,
                    lambda: self.asked_policy,
                    self._replace,
                    self._writable,
                    session,
                    self._warn,
                )
                yield

    async def set_policy(self, policy: Policy, phase: str | None = None) -> None:
        async with self._changing:
            await self._apply(policy, phase, ())

    async def allow(self, additions: Sequence[Addition]) -> None:
        """Until the sandbox stops, whatever is saved meanwhile."""
        async with self._changing:
            await self._apply(self.asked_policy, None, [*self._added, *additions])
            self.session.note(
                "allow",
                by=getpass.getuser(),
                rules=[{"secret": name, "rule": rule} for name, rule in additions],
            )

    def _in_force(self, policy: Policy, added: Sequence[Addition]) -> Policy:
        for name, rule in added:
            if name is None or name in policy.secrets:
                policy = with_additions(
                    policy, [(name, rule)] if name else allowing(policy, rule), "keyless allow"
                )
        if added:
            check_bindings(policy)
        return with_controls(policy, self.plan.settings)

    def _tell_of(self, background: Background, ask: dict[str, Any]) -> None:
        async def consult(on_ask: OnAsk) -> None:
            with trio.move_on_after(self.plan.settings.ask_timeout), suppress(AuditError):
                try:
                    reply = await on_ask(Ask.of({**ask, "run": self.run_id}))
                except Exception as error:
                    self._warn(f"on_ask failed with {error!r}, so the request is declined")
                    reply = False
                if reply is not None:
                    allows = reply is True or reply in ("allow", "always")
                    self.session.answer(
                        ask["id"], allows=allows, always=reply in ("always", "never"), by="callback"
                    )

        if self.plan.on_ask:
            background.start(consult, self.plan.on_ask)
        else:
            self._warn(f"waiting  {Ask.of(ask)}\nto allow keyless answer {ask['id']} allow")

    async def _replace(self, earlier: Policy, saved: Policy) -> bool:
        """A file that was saved must not undo a policy that a caller has set meanwhile."""
        async with self._changing:
            if is_still := self.asked_policy is earlier:
                await self._apply(saved, None, self._added)
            return is_still

    async def _apply(self, policy: Policy, phase: str | None, added: Sequence[Addition]) -> None:
        assert self._resolve
        plan, session = self.plan, self.session
        acceptance.refuse_writable_inputs(policy, self._writable, session.policy)
        resolved = await self._resolve(
            self._in_force(acceptance.enforceable(policy, plan.settings, self._writable, self._warn), added)
        )
        await session.set_policy(resolved.policy, plan.secret_variables, phase)
        self.resolved, self.asked_policy, self._added = resolved, policy, added
        if self.on_change:
            await self.on_change()
