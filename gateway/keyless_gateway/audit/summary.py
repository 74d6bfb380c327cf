"""What a run says of itself as it ends, in bounded memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from keyless_gateway.audit.reader import Row

_MOST_KEYS = 20_000
OTHERS = "(others)"


def _count[K](counter: Counter[K], key: K, overflow: K, amount: int = 1) -> None:
    counter[key if key in counter or len(counter) < _MOST_KEYS else overflow] += amount


@dataclass
class Summary:
    reached: Counter[str] = field(default_factory=Counter)
    published: Counter[str] = field(default_factory=Counter)  # connections, by the sandbox's port
    refused: Counter[tuple[str, str]] = field(default_factory=Counter)  # by host and reason
    failed: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], Row] = field(default_factory=dict)  # the first of each of those
    expected: Counter[str] = field(default_factory=Counter)
    secrets: Counter[tuple[str, str]] = field(default_factory=Counter)  # by name and host
    unswapped: Counter[tuple[str, str]] = field(default_factory=Counter)  # by name and header
    scrubbed: int = 0
    lacks_allow_rules: bool = False

    def add_all(self, rows: Iterable[Row]) -> "Summary":
        for row in rows:
            self.add(row)
        return self

    def add(self, row: Row) -> None:
        host = str(row["host"])
        self.scrubbed += row["scrubbed"]
        for name in row["secrets"]:
            _count(self.secrets, (name, host), (name, OTHERS))
        for left in row.get("unswapped", ()):
            _count(self.unswapped, (left["secret"], left["header"]), (left["secret"], OTHERS))
        if row["kind"] == "dns" and row["reason"] not in ("limit_reached", "dns_type"):
            return
        if row["kind"] == "published":
            _count(self.published, str(row["port"]), OTHERS)
        elif row.get("quiet"):
            _count(self.expected, host, OTHERS)
        elif row["verdict"] == "deny":
            self._problem(self.refused, row, row["reason"])
            self.lacks_allow_rules |= any(each["under"] == "allow" for each in row.get("advice") or ())
        elif row.get("failure"):
            self._problem(self.failed, row, row["failure"])
        else:
            _count(self.reached, host, OTHERS)

    def _problem(self, counter: Counter[tuple[str, str]], row: Row, reason: str) -> None:
        _count(counter, (row["host"], reason), (OTHERS, reason))
        if (row["host"], reason) in counter:
            example = {name: (row.get(name) or "")[:2000] for name in ("message", "error", "detail")}
            self.examples.setdefault((row["host"], reason), example)
