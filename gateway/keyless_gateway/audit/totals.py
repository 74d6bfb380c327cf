"""Sums of rows, by a bounded number of keys."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from keyless_gateway.audit.records import Row

OTHERS = "(others)"

_MOST_KEYS = 20_000


def count[K](counter: Counter[K], key: K, overflow: K, amount: int = 1) -> None:
    counter[key if key in counter or len(counter) < _MOST_KEYS else overflow] += amount


@dataclass(slots=True)
class Totals:
    requests: int = 0
    refused: int = 0
    sent: int = 0
    received: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0
    unpriced: int = 0  # requests that used tokens at no known price


class Table(dict[tuple[str, ...], Totals]):
    def __init__(self, by: str, shows: str) -> None:
        self.by, self.shows = by.split(), shows.split()

    def __missing__(self, key: tuple[str, ...]) -> Totals:
        if len(self) >= _MOST_KEYS:  # a policy has only so many secrets
            key = tuple(part if name == "secret" else OTHERS for name, part in zip(self.by, key, strict=True))
        return self.setdefault(key, Totals())

    def add(self, key: tuple[str, ...], row: Row, times: int) -> None:
        totals = self[key]
        totals.requests += times
        totals.refused += times * (row["verdict"] == "deny")
        totals.sent += times * (row["sent"] or 0)
        totals.received += times * (row["received"] or 0)
        if tokens := row.get("tokens"):
            totals.input_tokens += times * tokens["input"]
            totals.output_tokens += times * tokens["output"]
            totals.cost_usd = round(totals.cost_usd + times * (row.get("cost_usd") or 0), 8)
            totals.unpriced += times * (row.get("cost_usd") is None)

    def as_data(self, most: int | None) -> list[dict[str, Any]]:
        """The largest first."""
        used = (item for item in self.items() if item[1].requests)
        return [
            {**dict(zip(self.by, key, strict=True)), **{name: getattr(totals, name) for name in self.shows}}
            for key, totals in sorted(
                used, key=lambda item: (-item[1].sent - item[1].received, -item[1].requests)
            )[:most]
        ]
