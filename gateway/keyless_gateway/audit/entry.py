"""One exchange's way into the log: a record before it leaves, and another when it is over."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from keyless_gateway.audit.writer import AuditLog, now
from keyless_gateway.errors import AuditError
from keyless_policies.decide import Decision
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from keyless_gateway.programs import Claim

type Kind = Literal["http", "websocket", "tcp", "tls", "dns", "published"]

_CREDENTIAL = re.compile(
    r"([?&;][^=&;?]{0,64}?(?:key|token|secret|passw(?:or)?d|pwd|sig|signature|credential|auth|authorization"
    r"|code|session|jwt|assertion)s?(?:[_-]?id)?=)([^&]+)",
    re.IGNORECASE,
)


def masked(path: str) -> str:
    """The length stays, as it is what would give away data smuggled under such a name."""
    start, mark, query = path.partition("?")
    return (
        start + _CREDENTIAL.sub(lambda match: f"{match[1]}***{len(match[2])}", mark + query)
        if query
        else path
    )


class Entry:
    def __init__(
        self, log: AuditLog, redact: Callable[[str], str], claim: "Claim | None" = None, **identity: object
    ) -> None:
        self._claim = claim
        self._log = log
        self._redact = redact
        self._started = time.monotonic()
        self._announced: set[str] | None = None  # the secrets on record, once it has begun
        self._unwritten: dict[str, object] = {"time": now(), **identity}
        self.status: int | None = None
        self.sent = self.received = self.scrubbed = 0

    def set(self, **fields: object) -> None:
        self._unwritten.update(fields)

    def decided(self, decision: Decision) -> None:
        self.set(verdict=decision.verdict, reason=decision.reason, rule=decision.rule)
        if not decision.allowed:
            self.set(message=decision.message, secrets=[])
        if decision.advice:
            self.set(advice=[{"under": key, "rule": self._redact(rule)} for key, rule in decision.advice])
        if decision.quiet:
            self.set(quiet=True)

    def stopped(self, decision: Decision, *, was_sent: bool) -> None:
        if was_sent or decision.reason is Reason.UPSTREAM_FAILED:
            # The verdict stands: it was allowed, and then something failed.
            self.set(error=decision.message, failure=decision.reason)
            if not was_sent:
                self.set(secrets=[])
        else:
            self.decided(decision)

    def begin(self, secrets: Sequence[str]) -> None:
        """Call it again before any further secret goes. Raises AuditError, after which nothing may be sent."""
        self.set(secrets=list(secrets))
        if self._announced is None:
            self._write("begin")
            self._announced = set(secrets)
        elif not self._announced.issuperset(secrets):
            self._log.note("secrets", id=self._unwritten["id"], secrets=list(secrets))
            self._announced.update(secrets)

    def end(self) -> None:
        """Raises AuditError."""
        milliseconds = round((time.monotonic() - self._started) * 1000, 1)
        self.set(status=self.status, sent=self.sent, received=self.received, scrubbed=self.scrubbed)
        self.set(ms=milliseconds)
        self._write("row" if self._announced is None else "end")

    def end_if_possible(self) -> None:
        """For when a failure has nothing left to stop. The log counts it, and the run's summary tells."""
        with suppress(AuditError):
            self.end()

    def _write(self, record_type: str) -> None:
        fields = self._unwritten
        if self._claim and self._claim.program:
            fields["program"], self._claim = self._claim.program, None
        for name in fields.keys() & {
            "host",
            "method",
            "path",
            "message",
            "error",
            "tool",
            "model",
            "program",
        }:
            fields[name] = self._redact(str(fields[name]))
        if isinstance(refs := fields.get("refs"), list):
            fields["refs"] = list(map(self._redact, refs))
        if "path" in fields:
            fields["path"] = masked(str(fields["path"]))
        self._log.write({"type": record_type, **fields})
        self._unwritten = {"id": fields["id"]}
