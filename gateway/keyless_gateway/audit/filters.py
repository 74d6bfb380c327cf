"""Picks rows out of a log."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from keyless_gateway.audit.reader import Row
from keyless_gateway.errors import AuditError
from keyless_policies.hosts import HostPattern
from keyless_policies.values import parse_seconds


@dataclass(frozen=True)
class Filter:
    denied: bool = False
    hosts: tuple[HostPattern, ...] = ()
    secrets: frozenset[str] = frozenset()
    since: str = ""

    @classmethod
    def parse(
        cls, denied: bool, hosts: list[str] | None, secrets: list[str] | None, since: str | None
    ) -> "Filter":
        try:
            patterns = tuple(HostPattern.parse(host, default_ports=None) for host in hosts or ())
        except ValueError as error:
            raise AuditError(f"--host: {error}") from None
        return cls(
            denied,
            patterns,
            frozenset(name.strip().upper() for name in secrets or ()),
            _moment(since) if since else "",
        )

    def __call__(self, row: Row) -> bool:
        return (
            (not self.denied or row["verdict"] == "deny")
            and row["time"] >= self.since
            and (not self.hosts or any(pattern.matches(row["host"], row["port"]) for pattern in self.hosts))
            and (not self.secrets or any(str(name).upper() in self.secrets for name in names_in(row)))
        )


def names_in(row: Row) -> list[str]:
    """The secrets that a request used, or tried to."""
    return [*(row["secrets"] or ()), *(row.get("carried") or ())]


def _moment(text: str) -> str:
    """In the log's own form, which sorts as text."""
    try:
        if re.match(r"\s*\d{4}-", text):
            moment = datetime.fromisoformat(text.strip().upper())
        else:
            moment = datetime.now(UTC) - timedelta(seconds=parse_seconds(text))
        return (
            moment.replace(tzinfo=moment.tzinfo or UTC)
            .astimezone(UTC)
            .isoformat(timespec="milliseconds")[:23]
        )
    except (ValueError, OverflowError):
        raise AuditError(
            f"--since: write {text!r} as in 15m, 2h, 2026-03-01 or 2026-03-01T09:30+01:00"
        ) from None
