"""Keeps a sandbox's model requests within their budgets, and says in each row what it used.

A request is charged its most as it leaves, and gets the difference back once its provider has said what it used. So
nothing that is open, abandoned or lost in a crash goes uncounted.
"""

import json
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio

from keyless_gateway import prices
from keyless_gateway.admission.facts import ModelCall
from keyless_gateway.admission.grants import Grant, Purse
from keyless_gateway.audit.entry import Entry
from keyless_gateway.errors import AuditError, refusal
from keyless_gateway.inspectors.documents import Documents
from keyless_gateway.inspectors.usage import HINT, Reported, is_only_usage
from keyless_gateway.ledger import Ledger
from keyless_gateway.prices import Spent
from keyless_policies.reasons import Reason

_ROUNDING = 1e-9
_LAST_MESSAGES = ("response.completed", "response.incomplete", "response.failed", "error")
_FIRST_MESSAGE = "response.created"


class Budgets:
    def __init__(self, ledger: Ledger) -> None:
        self.changed = trio.lowlevel.ParkingLot()
        self.refusals = trio.lowlevel.ParkingLot()
        self.last_refusal = ""
        self._ledger = ledger
        self._open = Counter[str]()  # the part of each amount that is only set aside

    def has_room(self, grant: Grant) -> bool:
        """False while open requests could use up the rest. Raises Refusal once it is spent."""
        has_room = True
        for purse in grant.purses:
            for unit, limit in (("usd", purse.budget.usd), ("tokens", purse.budget.tokens)):
                charged = self._ledger[key := _key(purse, unit)] + _ROUNDING
                if limit is not None and (spent := charged - self._open[key]) >= limit:
                    amounts = (
                        f"${spent:,.2f} of ${limit:,.2f}"
                        if unit == "usd"
                        else f"{spent:,.0f} of {limit:,} tokens"
                    )
                    self.last_refusal = f"The budget of {purse.owner} is spent: {amounts}."
                    self.refusals.unpark_all()
                    raise refusal(
                        Reason.BUDGET_SPENT, f"{self.last_refusal} Only its owner can raise it.", purse.origin
                    )
                has_room &= limit is None or charged < limit
        return has_room

    def set_aside(self, purses: tuple[Purse, ...], most: Spent) -> None:
        """Raises AuditError, and must be settled all the same."""
        self._open.update(amounts := _amounts(purses, most))
        self._ledger.add(amounts)

    def settle(self, purses: tuple[Purse, ...], most: Spent, spent: Spent) -> None:
        before, after = _amounts(purses, most), _amounts(purses, spent)
        self._open.subtract(before)
        with suppress(AuditError):
            self._ledger.add({key: after[key] - before[key] for key in before})
        self.changed.unpark_all()


def _key(purse: Purse, unit: str) -> str:
    return json.dumps(["budget", purse.owner, unit])


def _amounts(purses: tuple[Purse, ...], spent: Spent) -> dict[str, Any]:
    units = {"usd": spent.usd or 0, "tokens": spent.input + spent.output}
    return {_key(purse, unit): amount for purse in purses for unit, amount in units.items()}


@dataclass
class _Turn:
    api: str
    call: ModelCall
    purses: tuple[Purse, ...]
    most: Spent
    reported: Reported = field(default_factory=Reported)


class Meter:
    """One exchange's answers: one, or on a WebSocket one after another."""

    def __init__(self, budgets: Budgets, entry: Entry) -> None:
        self._budgets = budgets
        self._entry = entry
        self._turns: deque[_Turn] = deque()
        self._total = Spent()
        self._uncounted = 0  # a socket's handshake, and its messages that ask for no answer
        self._has_begun = False  # the provider is at work
        self._is_tangled = False  # which answer belongs to which message can no longer be told

    @property
    def is_running(self) -> bool:
        return bool(self._turns)

    def begin(self, grant: Grant) -> None:
        """Call it with no wait since the budgets had room. Raises AuditError."""
        if grant.api and (call := grant.facts.call) and call.cost == "tokens":
            most = prices.most(grant.api, call) if grant.purses else Spent()
            self._turns.append(_Turn(grant.api, call, grant.purses, most))
            if grant.purses:
                self._budgets.set_aside(grant.purses, most)
        else:
            self._uncounted += 1

    def reader(self, content_type: str) -> Documents:
        """Of a response. What it gives back lacks the usage, if only we asked for that."""

        def see(event: Any) -> Any:
            turn.reported.see(event)
            return None if turn.call.hides_usage and is_only_usage(event) else event

        turn = self._turns[0]
        return Documents(content_type, HINT, see)

    def end_response(self) -> None:
        self._turns[0].reported.end()
        self._settle()

    def see_message(self, message: bytes) -> None:
        """From the provider, on a WebSocket."""
        if not (self._turns and any(kind.encode() in message for kind in (_FIRST_MESSAGE, *_LAST_MESSAGES))):
            return
        with suppress(ValueError, AttributeError, RecursionError):
            kind = (event := json.loads(message)).get("type")
            if kind == _FIRST_MESSAGE:
                self._has_begun = True
            elif kind == "error":
                self._is_tangled |= len(self._turns) > 1 or self._uncounted > 1
                self.close(was_refused=not (self._has_begun or self._is_tangled))
                self._has_begun = False
            elif kind in _LAST_MESSAGES:
                # Answers may end in any order, so the dearest stay set aside.
                self._turns = deque(
                    sorted(self._turns, key=lambda turn: (turn.most.usd or 0, turn.most.output))
                )
                if not (self._is_tangled and self._turns[0].purses):
                    self._turns[0].reported.see(event)
                self._settle()
                self._has_begun = bool(self._turns)

    def close(self, *, was_refused: bool = False) -> None:
        while self._turns:
            self._settle(was_refused=was_refused)

    def _settle(self, *, was_refused: bool = False) -> None:
        turn = self._turns.popleft()
        said, call = turn.reported, turn.call
        spent = prices.reported(turn.api, (said.model, *call.models), said.usage) if said.usage else None
        is_exact = bool(spent and said.is_final)
        if turn.purses and not (is_exact or was_refused):
            spent = prices.most(
                turn.api, call, spent.input if spent and call.most_input is not None else None
            )
        if turn.purses:
            self._budgets.settle(turn.purses, turn.most, spent or Spent())
        if call.models or said.model:
            self._entry.set(model=call.models[0] if call.models else said.model)
        if spent:
            total = self._total = self._total.plus(spent)
            self._entry.set(tokens={"input": total.input, "output": total.output})
            self._entry.set(
                cost_usd=total.usd and round(total.usd, 8), **({} if is_exact else {"estimated": True})
            )
