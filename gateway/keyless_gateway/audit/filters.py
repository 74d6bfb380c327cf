"""Picks rows out of a log."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from keyless_gateway.audit.records import Record, Row
from keyless_gateway.errors import AuditError
from keyless_policies.hosts import HostPattern
from keyless_policies.values import parse_seconds

_SEARCHED = ("status", "reason", "rule", "failure", "program", "model", "tool", "refs")


@dataclass(frozen=True)
class Filter:
    """Letter case never matters."""

    verdict: str = ""
    hosts: tuple[HostPattern, ...] = ()
    secrets: frozenset[str] = frozenset()
    programs: frozenset[str] = frozenset()
    words: tuple[str, ...] = ()
    since: str = ""
    until: str = ""

    @classmethod
    def parse(
        cls,
        verdict: str = "",
        host: Sequence[str] | None = None,
        secret: Sequence[str] | None = None,
        program: Sequence[str] | None = None,
        search: str | None = None,
        since: str | None = None,
        until: str | None = None,
    ) -> "Filter":
        try:
            patterns = tuple(HostPattern.parse(each.strip(), default_ports=None) for each in host or ())
        except ValueError as error:
            raise AuditError(f"--host: {error}") from None
        secrets, programs = (
            frozenset(each.strip().lower() for each in names or ()) for names in (secret, program)
        )
        words = tuple((search or "").lower().split())
        return cls(
            verdict, patterns, secrets, programs, words, _moment(since, "--since"), _moment(until, "--until")
        )

    def __call__(self, row: Row) -> bool:
        return (
            (not self.verdict or row["verdict"] == self.verdict)
            and self._covers(row["time"])
            and (not self.hosts or any(pattern.matches(row["host"], row["port"]) for pattern in self.hosts))
            and (not self.secrets or any(name.lower() in self.secrets for name in _secrets_in(row)))
            and (not self.programs or (row.get("program") or "").lower() in self.programs)
            and (not self.words or all(map(_text_of(row).__contains__, self.words)))
        )

    def takes_event(self, event: Record) -> bool:
        """What concerns requests leaves every event out."""
        return self == Filter(since=self.since, until=self.until) and self._covers(str(event.get("time")))

    def _covers(self, time: str) -> bool:
        return time >= self.since and (not self.until or time < self.until)


def _secrets_in(row: Row) -> list[str]:
    return [*names_in(row), *(each["secret"] for each in row.get("unswapped") or ())]


def _text_of(row: Row) -> str:
    request = f"{row['method'] or row['kind']} {row['host']}{row['path'] or ''}"
    return " ".join(
        [
            request,
            "scrubbed" * bool(row["scrubbed"]),
            *_secrets_in(row),
            *(str(row.get(name) or "") for name in _SEARCHED),
        ]
    ).lower()


def names_in(row: Row) -> list[str]:
    """The secrets that a request used, or tried to."""
    return [*(row["secrets"] or ()), *(row.get("carried") or ())]


def _moment(text: str | None, option: str) -> str:
    """In the log's own form, which sorts as text."""
    if not text:
        return ""
    try:
        if re.match(r"\s*\d{4}-", text):
            moment = datetime.fromisoformat(text.strip().upper())
        elif text.strip()[-1:].isdigit():  # days were more likely meant than seconds
            raise ValueError
        else:
            moment = datetime.now(UTC) - timedelta(seconds=parse_seconds(text))
        return (
            moment.replace(tzinfo=moment.tzinfo or UTC)
            .astimezone(UTC)
            .isoformat(timespec="milliseconds")[:23]
        )
    except (ValueError, OverflowError):
        raise AuditError(
            f"{option}: write {text!r} as in 15m, 2h, 2026-03-01 or 2026-03-01T09:30+01:00"
        ) from None
