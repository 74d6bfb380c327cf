"""What looks wrong in a log. Memory is bounded."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from keyless_gateway.audit.records import Row
from keyless_gateway.audit.totals import OTHERS, Table, count

LARGE_UPLOAD_BYTES = 5_000_000
MANY_NAMES = 30

_MOST_FINDINGS = 20
# What encoded data looks like: a very long name or label, or a long label that mixes letters and digits.
_ODD_NAME = re.compile(r".{100}|(?:.*\.)?(?:[^.]{40}|(?=[^.]*\d)(?=[^.]*[a-z])[a-z0-9]{24})")


class Findings:
    def __init__(self) -> None:
        self._suspect = defaultdict[str, Counter[tuple[str, str]]](Counter)  # by kind, then host and detail
        self._names_below = Counter[str]()
        self._uploads: list[tuple[int, str, str]] = []

    def add(self, row: Row) -> None:
        host, reason = row["host"][:300], row["reason"]
        if row["kind"] == "dns":
            count(self._names_below, ".".join(host.split(".")[-2:]), OTHERS)
            if reason == "bad_request" or _ODD_NAME.match(host):
                self._note(
                    "odd DNS name", host, "not a host name" if reason == "bad_request" else "it may hold data"
                )
        elif reason == "secret_misdirected":
            self._note("misdirected secret", host, ", ".join(row.get("carried") or ()))
        elif reason == "foreign_credential":
            self._note("foreign credential", host, "")
        if row["scrubbed"]:
            self._note("scrubbed echo", host, request_of(row), row["scrubbed"])
        if (sent := row["sent"] or 0) >= LARGE_UPLOAD_BYTES:
            self._uploads = heapq.nlargest(_MOST_FINDINGS, [*self._uploads, (sent, host, request_of(row))])

    def as_data(self, hosts: Table) -> Iterator[dict[str, Any]]:
        def finding(
            kind: str, host: str, detail: str, count: int = 1, sent: int | None = None
        ) -> dict[str, Any]:
            return {"kind": kind, "host": host, "detail": detail, "count": count, "sent": sent}

        for kind in ("misdirected secret", "foreign credential", "scrubbed echo", "odd DNS name"):
            for (host, detail), times in self._suspect[kind].most_common(_MOST_FINDINGS):
                yield finding(kind, host, detail, times)
        for parent, times in self._names_below.most_common(_MOST_FINDINGS):
            if times >= MANY_NAMES:
                yield finding("odd DNS name", f"*.{parent}", "many different names", times)
        for sent, host, request in self._uploads:
            yield finding("large upload", host, request, sent=sent)
        listed = {host for _, host, _ in self._uploads}
        for (host,), totals in heapq.nlargest(_MOST_FINDINGS, hosts.items(), key=lambda item: item[1].sent):
            if host not in listed and totals.sent >= max(10 * LARGE_UPLOAD_BYTES, totals.received):
                yield finding("large upload", host, "in many small requests", totals.requests, totals.sent)

    def _note(self, kind: str, host: str, detail: str, times: int = 1) -> None:
        count(self._suspect[kind], (host, detail), (OTHERS, ""), times)


def request_of(row: Row) -> str:
    return f"{row['method'] or row['kind']} {(row['path'] or '').partition('?')[0][:200]}".strip()
