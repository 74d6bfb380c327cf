"""Holds requests until someone on the host answers. Nothing that comes over a sandbox's wire reaches this."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import trio

from keyless_gateway import limits
from keyless_gateway.admission.facts import Question
from keyless_gateway.admission.grants import Grant
from keyless_gateway.audit.entry import Entry, masked
from keyless_gateway.audit.writer import now
from keyless_gateway.errors import refusal
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from keyless_gateway.session import Session

USUAL_PATIENCE = 120.0


class _Answer(NamedTuple):
    allows: bool
    by: str


@dataclass
class _Waiting:
    shown: dict[str, Any]
    scope: object  # what `always` covers
    deadline: float
    judge: object  # under a new policy, it stays only while a request waits
    requests: int = 0
    answer: _Answer | None = None
    done: trio.Event = field(default_factory=trio.Event)


class Desk:
    def __init__(self, session: "Session") -> None:
        self.patience = USUAL_PATIENCE
        self.on_ask: Callable[[dict[str, Any]], None] = lambda shown: None
        self._session = session
        self._waiting: dict[Question, _Waiting] = {}
        self._standing: dict[object, _Answer] = {}

    def waiting(self) -> list[dict[str, Any]]:
        self._drop_expired()
        return [
            {
                **each.shown,
                "requests": each.requests,
                "seconds_left": round(each.deadline - trio.current_time()),
            }
            for each in self._waiting.values()
            if not each.answer
        ]

    async def ask(self, grant: Grant, entry: Entry) -> None:
        """Returns if it is allowed. Raises Refusal or AuditError."""
        assert grant.question
        scope, covers = _scope_of(grant, question := grant.question)
        if not (answer := self._standing.get(scope)):
            answer = await self._wait(question, self._join(grant, question, scope, covers))
        if not answer:
            message = f"{grant.request} had no answer within {self.patience:g} seconds."
            raise refusal(Reason.UNANSWERED, message, grant.decision.rule)
        entry.set(answered_by=answer.by)
        if not answer.allows:
            raise refusal(
                Reason.DECLINED, f"{grant.request} was asked about, and declined.", grant.decision.rule
            )

    def answer(self, number: str, *, allows: bool, always: bool, by: str) -> bool:
        """False if no such question waits. Raises AuditError, and then it still does."""
        self._drop_expired()
        if not (
            asked := next(
                (each for each in self._waiting.values() if each.shown["id"] == number and not each.answer),
                None,
            )
        ):
            return False
        covers = {"covers": "{always}: {method} {host}:{port}{path}".format(**asked.shown)} if always else {}
        self._session.log.note(
            "answer", ask=number, answer="allow" if allows else "deny", always=always, by=by, **covers
        )
        if always and len(self._standing) < limits.STANDING_ANSWERS:
            self._standing[asked.scope] = _Answer(allows, by)
        for each in self._waiting.values():
            if each is asked or (always and each.scope == asked.scope and not each.answer):
                each.answer = _Answer(allows, by)
                each.done.set()
        return True

    def _join(self, grant: Grant, question: Question, scope: object, covers: str) -> _Waiting:
        self._drop_expired()
        if waiting := self._waiting.get(question):
            return waiting
        if sum(not each.answer for each in self._waiting.values()) >= limits.WAITING_QUESTIONS:
            raise refusal(
                Reason.LIMIT_REACHED, f"{limits.WAITING_QUESTIONS} requests already wait for an answer."
            )
        redact = self._session.vault.redactor.text
        shown = {
            "id": os.urandom(3).hex(),
            "method": redact(question.method)[:64],
            "host": redact(question.host),
            "port": question.port,
            "path": _shortened(masked(redact(question.path))),
            "secrets": list(question.secrets),
            "refs": [redact(each)[:500] for each in question.refs[:100]]
            + [f"and {len(question.refs) - 100} more"] * (len(question.refs) > 100),
            "tool": redact(" ".join(question.tools)) or None,
            "rule": grant.decision.rule,
            "always": covers,
        }
        self._session.log.note("ask", **shown)
        waiting = self._waiting[question] = _Waiting(
            {**shown, "time": now()}, scope, trio.current_time() + self.patience, grant.snapshot.judge
        )
        self.on_ask(waiting.shown)
        return waiting

    async def _wait(self, question: Question, waiting: _Waiting) -> _Answer | None:
        """A question outlasts a client that gives up, so that its answer is there for the next try."""
        waiting.requests += 1
        try:
            with trio.move_on_at(waiting.deadline):
                await waiting.done.wait()
        finally:
            waiting.requests -= 1
        if self._waiting.get(question) is waiting:
            del self._waiting[question]
        return waiting.answer

    def _drop_expired(self) -> None:
        self._waiting = {
            key: each
            for key, each in self._waiting.items()
            if each.deadline > trio.current_time()
            and (each.requests or each.judge is self._session.snapshot.judge)
        }


def _shortened(path: str) -> str:
    """Its end can change what it means."""
    return (
        path
        if len(path) <= 2000
        else f"{path[:1000]} [{len(path) - 2000} characters left out] {path[-1000:]}"
    )


def _scope_of(grant: Grant, question: Question) -> tuple[object, str]:
    """Where the policy has nothing to say of a host, an answer for always is for all of it."""
    judge = grant.snapshot.judge
    rules = judge.rules_for(question.host, question.port)
    if question.method and not (rules.allow or rules.bindings or rules.ask):
        return (judge.phase, question.host, question.port), "every request to this host"
    alike = question._replace(path=question.path.partition("?")[0], content="")
    what = (
        "this tool" if question.tools else "pushes of these refs" if question.refs else "this method and path"
    )
    return (judge.phase, alike), what if question.method else "connections to this port"
