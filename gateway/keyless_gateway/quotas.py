"""What one sandbox has used: of its rules' limits, and of the memory that it may make the gateway hold."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace

import trio

from keyless_gateway import limits
from keyless_gateway.admission.grants import Charge
from keyless_gateway.errors import Refusal, refusal
from keyless_gateway.ledger import Ledger
from keyless_policies.decide import deny
from keyless_policies.reasons import Reason


class Quotas:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._recent: dict[str, deque[float]] = defaultdict(deque)
        self._held: dict[object, int] = {}
        self._held_in_all = 0

    def charge(self, charges: Iterable[Charge]) -> None:
        """Count a request against every limit that it falls under, or against none if one is reached."""
        now, charged = trio.current_time(), set[str]()
        # A limit in all is named first, as waiting does not help with that.
        for charge in sorted(charges, key=self._is_used_up, reverse=True):
            rule, recent = charge.rule, self._recent[charge.counter]
            assert rule.limit
            charged.add(charge.counter)
            while recent and recent[0] <= now - 60:
                recent.popleft()
            if self._is_used_up(charge):
                message = f"The limit of {rule.limit.total} in all for {rule.describe()} is used up."
                raise refusal(Reason.LIMIT_REACHED, message, rule.origin, status=403)  # clients retry a 429
            if len(recent) >= (rule.limit.per_minute or math.inf):
                message = f"The limit of {rule.limit.per_minute} a minute for {rule.describe()} is reached."
                wait = math.ceil(recent[0] + 60 - now)
                raise Refusal(replace(deny(Reason.LIMIT_REACHED, message, rule.origin), retry_after=wait))
        for counter in charged:
            self._recent[counter].append(now)
        if charged:
            self._ledger.add(dict.fromkeys(charged, 1))

    def _is_used_up(self, charge: Charge) -> bool:
        limit = charge.rule.limit
        return self._ledger[charge.counter] >= ((limit and limit.total) or math.inf)

    def hold(self, holder: object, count: int) -> None:
        """Say how many bytes something now holds, and with 0 that it is done."""
        self._held_in_all += count - self._held.pop(holder, 0)
        if count:
            self._held[holder] = count
            if self._held_in_all > limits.HELD_BYTES:
                message = f"The sandbox's open messages come to over {limits.HELD_BYTES // limits.MIB} MiB."
                raise refusal(Reason.LIMIT_REACHED, message)
