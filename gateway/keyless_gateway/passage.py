"""An open request or tunnel: what is known of it, and its grant under whichever snapshot is current."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import trio

from keyless_gateway import limits
from keyless_gateway.admission.advice import advised
from keyless_gateway.admission.facts import SENT, Facts, ModelCall, Sighting
from keyless_gateway.admission.grants import Grant
from keyless_gateway.admission.verdict import admit, carried_by
from keyless_gateway.audit.entry import Entry
from keyless_gateway.budgets import Meter
from keyless_gateway.errors import Refusal, SecretError, fault, refusal
from keyless_gateway.session import Session
from keyless_policies.addresses import scope_of
from keyless_policies.decide import Request
from keyless_policies.reasons import Reason


class Passage:
    """After every wait, ask for the grant again. Its work runs within `open`."""

    def __init__(self, session: Session, entry: Entry, request: Request) -> None:
        self.session = session
        self.entry = entry
        self.request = request
        self.facts = Facts()
        self.meter = Meter(session.budgets, entry)
        self.scope = trio.CancelScope()
        self.sent: Grant | None = None  # the one that it left with
        self.revoked: Refusal | None = None
        self._grant: Grant | None = None
        self._committed: object = None
        self._charged: set[object] = set()
        self._asking = trio.CancelScope()
        self._renewed: set[tuple[str, int]] = set()

    @contextmanager
    def open(self) -> Iterator[None]:
        """If a new policy forbids it, the block is cancelled and the refusal raised."""
        session = self.session
        if len(session.passages) >= limits.EXCHANGES:
            raise refusal(Reason.LIMIT_REACHED, f"The sandbox already has {limits.EXCHANGES} requests open.")
        session.passages.add(self)
        try:
            with self.scope:
                yield
        finally:
            session.passages.remove(self)
            self.meter.close(was_refused=not self.sent or (self.entry.status or 0) >= 300)
            session.last_active = trio.current_time()
        if self.revoked:
            raise self.revoked

    def learn(self, facts: Facts) -> None:
        if facts is not self.facts:
            self.facts, self._grant = facts, None

    def grant(self) -> Grant:
        """Raises Refusal."""
        if not self._grant or self._grant.snapshot is not self.session.snapshot:
            self._grant = self.grant_with(self.facts)
        return self._grant

    def grant_with(self, facts: Facts) -> Grant:
        snapshot = self.session.snapshot
        if isinstance(verdict := admit(snapshot, self.request, facts), Grant):
            return verdict
        if self.sent:
            raise verdict
        self.entry.set(phase=snapshot.judge.phase)
        if carried := carried_by(snapshot, facts):
            self.entry.set(carried=carried)
        if facts.addresses:
            self.entry.set(address=str(max(facts.addresses, key=scope_of)))
        raise Refusal(advised(snapshot, self.request, facts, verdict.decision))

    def may_reach(self, facts: Facts) -> bool:
        """Whether it is allowed with these facts about its address. If so, they become its own."""
        if facts is not self.facts:
            if not isinstance(verdict := admit(self.session.snapshot, self.request, facts), Grant):
                return False
            self.facts, self._grant = facts, verdict
        return True

    def commit(self, grant: Grant) -> None:
        """Charges and records whatever the grant adds to those before it. Raises Refusal or AuditError."""
        if (terms := (grant.snapshot, grant.decision, grant.carried)) == self._committed:
            return
        if charges := [each for each in grant.charges if each.counter not in self._charged]:
            self.session.quotas.charge(charges)
            self._charged.update(each.counter for each in charges)
        self.entry.set(phase=grant.snapshot.judge.phase)
        self.entry.decided(grant.decision)
        self.entry.begin(grant.carried)
        self._committed = terms

    async def wait_for_leave(self, grant: Grant) -> bool:
        """For an answer, or for room in a budget. False if there was nothing to wait for."""
        if not grant.question and self.session.budgets.has_room(grant):
            return False
        if not self._committed:  # for its row, if its client gives up
            self.entry.set(
                verdict="deny", reason=Reason.UNANSWERED if grant.question else Reason.LIMIT_REACHED
            )
        if grant.question:
            with trio.CancelScope() as self._asking:
                await self.session.desk.ask(grant, self.entry)
                self.learn(replace(self.facts, answered=grant.question))
        else:
            await self.session.budgets.changed.park()
        return True

    def may_leave(self, grant: Grant) -> bool:
        return not (grant.unread or grant.question or self.due(grant)) and self.session.budgets.has_room(
            grant
        )

    async def admit_call(self, call: ModelCall) -> None:
        """For a message on a model API's WebSocket."""
        while await self.wait_for_leave(grant := self.grant_with(replace(self.facts, call=call))):
            pass
        self.meter.begin(grant)

    def due(self, grant: Grant) -> list[str]:
        """Each is renewed once for a request, so that a short `ttl` cannot hold it for ever."""
        vault, editions = self.session.vault, grant.snapshot.editions
        return [
            name
            for name in grant.carried
            if vault.is_due(name) and (name, editions[name]) not in self._renewed
        ]

    async def renew(self, name: str) -> None:
        assert self.session.renewals
        self._renewed.add((name, self.session.snapshot.editions[name]))
        try:
            await self.session.renewals.renew(name)
        except SecretError as error:
            self.entry.set(detail=str(error))
            raise refusal(Reason.SECRET_UNAVAILABLE, f"The host could not renew {name}.") from None

    def leave(self, grant: Grant) -> None:
        """It is sent, with no wait since the grant was derived and committed."""
        self.meter.begin(grant)
        self.sent = grant
        self._bind(each.secret for each in grant.swaps if each.place == "body")

    async def grant_for_message(self, secrets: Iterable[str]) -> Grant:
        """For a WebSocket message with these secrets' placeholders. It is charged and recorded."""
        sightings = tuple(Sighting(name, "websocket") for name in secrets)
        self._renewed.clear()
        while True:
            grant = self.grant_with(replace(self.facts, sightings=self.facts.sightings + sightings))
            swapped = {each.secret for each in grant.swaps if each.place == "websocket"}
            if not (due := [name for name in self.due(grant) if name in swapped]):
                break
            await self.renew(due[0])
        self.session.quotas.charge([each for each in grant.charges if each.secret in swapped])
        self.entry.begin(grant.carried)
        self._bind(swapped)
        return grant

    def judge_again(self) -> None:
        try:
            grant = self.grant()
            if self.sent:
                _check_unchanged(self.sent, grant)
            elif not grant.question:  # a rule has answered it
                self._asking.cancel()
        except Exception as error:
            self.revoked = error if isinstance(error, Refusal) else Refusal(fault(error))
            self.scope.cancel()

    def _bind(self, secrets: Iterable[str]) -> None:
        """It lasts only while these may go with it."""
        if new := {Sighting(name, SENT) for name in secrets}.difference(self.facts.sightings):
            self.learn(replace(self.facts, sightings=(*self.facts.sightings, *sorted(new))))


def _check_unchanged(sent: Grant, now: Grant) -> None:
    """What has left cannot be routed, read or checked in a new way."""
    host, watched = sent.request.host, dict(sent.watching)
    may_send_more = sent.facts.is_upgrade and now.swappable("websocket")
    if now.way != sent.way if may_send_more else now.way.route != sent.way.route:
        raise refusal(Reason.UPSTREAM_FAILED, f"The policy changed how {host} is reached or trusted.")
    if now.question:
        raise refusal(Reason.UNANSWERED, f"A rule that asks about {host} came after this began.")
    if any(each.name in now.decision.unread or each.judges for each in now.unread):
        raise refusal(
            Reason.NOT_ALLOWED, f"A rule about the bodies of requests to {host} came after this began."
        )
    if sent.request.method and now.is_scrubbed and not sent.is_scrubbed:
        raise refusal(Reason.UNSCRUBBABLE, f"A secret was bound to {host} after this began.")
    if any(each.guards and not wanted <= watched.get(each, frozenset()) for each, wanted in now.watching):
        raise refusal(Reason.UNSCRUBBABLE, f"A rule about the responses of {host} came after this began.")
