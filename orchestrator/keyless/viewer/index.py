"""One run's rows in a temporary database, so that a page of them is quick to find in a log of any size."""

import json
import sqlite3
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from keyless_gateway import Review, Row, Tail, is_live, names_in

PAGE_ROWS = 100

_SLICE_SECONDS = 0.3
_MOST_BARS = 120
_HOSTS_SHOWN = 12
_FILTERS = {
    "verdict": "verdict = ?",
    "host": "host = ?",
    "secret": "instr(secrets, ' ' || ? || ' ')",
    "text": "instr(lower(request), lower(?))",
    "before": "id < CAST(? AS INTEGER)",
    "from": "second >= CAST(? AS INTEGER)",
    "to": "second < CAST(? AS INTEGER)",
}


class Index:
    def __init__(self, path: Path) -> None:
        self._tail = Tail(path)
        self._review = Review()
        self._count = self._refused = 0
        self._bars: dict[int, list[int]] = {}  # allowed and refused, by the first second of each
        self._bar_seconds = 1
        # With no name, it is a private file that is gone once closed.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript("""
            CREATE TABLE found (id INTEGER PRIMARY KEY, second, is_dns, verdict, host, secrets, request);
            CREATE TABLE whole (id INTEGER PRIMARY KEY, json);
        """)

    def close(self) -> None:
        self._database.close()

    def view(self, filters: dict[str, str]) -> dict[str, Any]:
        """Reads on for a moment, and answers with what is known so far."""
        live, loading = is_live(path := self._tail.path), self._read_on()
        used = {name: value for name, value in filters.items() if name in _FILTERS and value}
        where = " AND ".join([*map(_FILTERS.__getitem__, used), "1" if filters.get("dns") else "NOT is_dns"])
        query = f"SELECT json FROM whole WHERE id IN (SELECT id FROM found WHERE {where} ORDER BY id DESC LIMIT ?)"
        found = [
            json.loads(text) for (text,) in self._database.execute(query, [*used.values(), PAGE_ROWS + 1])
        ][::-1]
        hosts = self._review.hosts.values()
        return {
            "live": live,
            "loading": self._tail.offset / max(path.stat().st_size, 1) if loading else None,
            "totals": {
                "requests": self._count,
                "refused": self._refused,
                "sent": sum(each.sent for each in hosts),
                "received": sum(each.received for each in hosts),
            },
            "timeline": {"seconds": self._bar_seconds, "bars": sorted(self._bars.items())},
            **self._review.as_data(_HOSTS_SHOWN),
            "rows": found[:PAGE_ROWS],
            "more": len(found) > PAGE_ROWS,
        }

    def _read_on(self) -> bool:
        """Whether there is more."""
        deadline, changed, more = time.monotonic() + _SLICE_SECONDS, dict[int, Row](), False
        try:
            for row in self._tail.changed_rows():
                changed[row["id"]] = row
                if row["id"] not in self._tail.unfinished:
                    self._review.add(row)
                if more := time.monotonic() > deadline:
                    break
        finally:
            self._store(changed)
        return more

    def _store(self, changed: dict[int, Row]) -> None:
        with self._database as database:
            for number, row in changed.items():
                second, is_dns = _second(row["time"][:19]), row["kind"] == "dns"
                request = f"{row['method']} {row['host']}{row['path'] or ''} {row['reason']}"
                values = (row["verdict"], row["host"], f" {' '.join(map(str, names_in(row)))} ", request)
                texts = [str(value).encode(errors="replace").decode() for value in values]
                is_new = database.execute(
                    "INSERT OR IGNORE INTO found VALUES (?,?,?,?,?,?,?)", (number, second, is_dns, *texts)
                ).rowcount
                if is_new and not is_dns:
                    self._tally(second, row["verdict"] == "deny")
                elif not is_new:
                    database.execute(
                        "UPDATE found SET verdict=?, host=?, secrets=?, request=? WHERE id=?",
                        (*texts, number),
                    )
            database.executemany(
                "REPLACE INTO whole VALUES (?,?)",
                ((number, json.dumps(row)) for number, row in changed.items()),
            )

    def _tally(self, second: int, refused: bool) -> None:
        self._count += 1
        self._refused += refused
        start = second - second % self._bar_seconds
        is_new = start not in self._bars
        self._bars.setdefault(start, [0, 0])[refused] += 1
        while is_new and max(self._bars) - min(self._bars) >= _MOST_BARS * self._bar_seconds:
            narrow, self._bars, self._bar_seconds = self._bars, {}, self._bar_seconds * 2
            for start, counts in narrow.items():
                wide = self._bars.setdefault(start - start % self._bar_seconds, [0, 0])
                wide[:] = map(int.__add__, wide, counts)


def _second(text: str) -> int:
    with suppress(ValueError):
        return int(datetime.fromisoformat(f"{text}Z").timestamp())
    return 0
