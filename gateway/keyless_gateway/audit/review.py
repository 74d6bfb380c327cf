"""What a reviewer wants from a whole log: totals by host and secret, and what looks wrong. Memory is bounded."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from keyless_gateway.audit.reader import Row

OTHERS = "(others)"
LARGE_UPLOAD_BYTES = 5_000_000
MANY_NAMES = 30

_MOST_KEYS = 20_000
_MOST_FINDINGS = 20
# What encoded data looks like: a very long name or label, or a long label that mixes letters and digits.
_ODD_NAME = re.compile(r".{100}|(?:.*\.)?(?:[^.]{40}|(?=[^.]*\d)(?=[^.]*[a-z])[a-z0-9]{24})")


@dataclass(slots=True)
class Totals:
    requests: int = 0
    refused: int = 0
    sent: int = 0
    received: int = 0


@dataclass
class Review:
    hosts: dict[str, Totals] = field(default_factory=dict)
    secrets: dict[tuple[str, str], Totals] = field(default_factory=dict)  # by name and host
    _suspect: dict[str, Counter[tuple[str, str]]] = field(
        default_factory=dict
    )  # by kind, then host and detail
    _names_below: Counter[str] = field(default_factory=Counter)
    _uploads: list[tuple[int, str, str]] = field(default_factory=list)

    def add(self, row: Row) -> None:
        host, sent = row["host"][:300], row["sent"] or 0
        if row["kind"] == "dns":
            return self._add_name(host, row)
        refused = row["verdict"] == "deny"
        tallies = [self._totals(self.hosts, host, OTHERS)]
        tallies += [self._totals(self.secrets, (name, host), (name, OTHERS)) for name in row["secrets"] or ()]
        for totals in tallies:
            totals.requests += 1
            totals.refused += refused
            totals.sent += sent
            totals.received += row["received"] or 0
        if row["reason"] == "secret_misdirected":
            self._note("misdirected secret", host, ", ".join(map(str, row.get("carried") or ())))
        elif row["reason"] == "foreign_credential":
            self._note("foreign credential", host, "")
        if row["scrubbed"]:
            self._note("scrubbed echo", host, _request(row), row["scrubbed"])
        if sent >= LARGE_UPLOAD_BYTES:
            self._uploads = heapq.nlargest(_MOST_FINDINGS, [*self._uploads, (sent, host, _request(row))])

    def findings(self) -> Iterator[dict[str, Any]]:
        def finding(
            kind: str, host: str, detail: str, count: int = 1, sent: int | None = None
        ) -> dict[str, Any]:
            return {"kind": kind, "host": host, "detail": detail, "count": count, "sent": sent}

        for kind in ("misdirected secret", "foreign credential", "scrubbed echo", "odd DNS name"):
            for (host, detail), count in self._suspect.get(kind, Counter()).most_common(_MOST_FINDINGS):
                yield finding(kind, host, detail, count)
        for parent, count in self._names_below.most_common(_MOST_FINDINGS):
            if count >= MANY_NAMES:
                yield finding("odd DNS name", f"*.{parent}", "many different names", count)
        for sent, host, request in self._uploads:
            yield finding("large upload", host, request, sent=sent)
        listed = {host for _, host, _ in self._uploads}
        for host, totals in heapq.nlargest(_MOST_FINDINGS, self.hosts.items(), key=lambda item: item[1].sent):
            if host not in listed and totals.sent >= max(10 * LARGE_UPLOAD_BYTES, totals.received):
                yield finding("large upload", host, "in many small requests", totals.requests, totals.sent)

    def as_data(self, most_hosts: int | None = None) -> dict[str, list[dict[str, Any]]]:
        hosts = sorted(
            self.hosts.items(), key=lambda item: (-item[1].sent - item[1].received, -item[1].requests)
        )
        secrets = sorted(self.secrets.items())[:most_hosts]
        return {
            "findings": list(self.findings()),
            "hosts": [{"host": host, **asdict(totals)} for host, totals in hosts[:most_hosts]],
            "secrets": [{"secret": name, "host": host, **asdict(totals)} for (name, host), totals in secrets],
        }

    def _add_name(self, name: str, row: Row) -> None:
        parent = ".".join(name.split(".")[-2:])
        self._names_below[
            parent if parent in self._names_below or len(self._names_below) < _MOST_KEYS else OTHERS
        ] += 1
        if row["reason"] == "bad_request" or _ODD_NAME.match(name):
            self._note(
                "odd DNS name",
                name,
                "not a host name" if row["reason"] == "bad_request" else "it may hold data",
            )

    def _note(self, kind: str, host: str, detail: str, count: int = 1) -> None:
        seen = self._suspect.setdefault(kind, Counter())
        seen[(host, detail) if (host, detail) in seen or len(seen) < _MOST_KEYS else (OTHERS, "")] += count

    @staticmethod
    def _totals[K](table: dict[K, Totals], key: K, overflow: K) -> Totals:
        return table.get(key) or table.setdefault(key if len(table) < _MOST_KEYS else overflow, Totals())


def _request(row: Row) -> str:
    return f"{row['method'] or row['kind']} {(row['path'] or '').partition('?')[0][:200]}".strip()
