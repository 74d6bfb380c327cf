"""One reading of one log through one filter. It goes on a moment at a time, so that a large log shows at once."""

import heapq
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import lru_cache
from typing import Any

from keyless.advice.overview import overview
from keyless.spec.settings import Settings
from keyless_gateway import Filter, Reader, Row, Summary, is_live, verify

PAGE_ROWS = 100

_KEPT_ROWS = 10 * PAGE_ROWS
_SLICE_SECONDS = 0.3
_MOST_BARS = 60


class Timeline:
    def __init__(self) -> None:
        self.bars: dict[int, list[int]] = {}  # allowed and refused, by the first second of each
        self.seconds = 1

    def add(self, row: Row, times: int = 1) -> None:
        second = _second(row["time"][:19])
        is_new = (start := second - second % self.seconds) not in self.bars
        self.bars.setdefault(start, [0, 0])[row["verdict"] == "deny"] += times
        while is_new and max(self.bars) - min(self.bars) >= _MOST_BARS * self.seconds:
            narrow, self.bars, self.seconds = self.bars, {}, self.seconds * 2
            for start, counts in narrow.items():
                wide = self.bars.setdefault(start - start % self.seconds, [0, 0])
                wide[:] = map(int.__add__, wide, counts)

    def as_data(self, unfinished: list[Row]) -> dict[str, Any]:
        for row in unfinished:
            self.add(row)
        data = {
            "seconds": self.seconds,
            "bars": [[start, *counts] for start, counts in sorted(self.bars.items())],
        }
        for row in unfinished:
            self.add(row, -1)
        return data


class Scan:
    def __init__(self, reader: Reader, wanted: Filter, with_dns: bool, ceiling: float) -> None:
        """It keeps the newest rows whose ids are below the ceiling."""
        self.reader = reader
        self._wanted, self._at_any_time, self._with_dns = (
            wanted,
            replace(wanted, since="", until=""),
            with_dns,
        )
        self._ceiling, self._floor = ceiling, -math.inf
        self._rows: list[Row] = []
        self._summary, self._timeline = Summary(), Timeline()
        self._began = reader.path.stat()
        self._next_check = time.monotonic() + self._began.st_size / 1e7
        reader.on_event = lambda event: self._summary.add_event(event) if wanted.takes_event(event) else None

    def is_stale(self, now: Reader) -> bool:
        """What has been read may since have been edited."""
        began, status = self._began, now.path.stat()
        if (
            now.header != self.reader.header
            or status.st_ino != began.st_ino
            or status.st_size < self.reader.chain.offset
        ):
            return True
        if time.monotonic() > self._next_check and is_live(now.path) and self.reader.verdict.state == "open":
            started, is_tampered = time.monotonic(), verify(now.path, now.key).state == "tampered"
            self._next_check = started + 20 * (time.monotonic() - started)  # a twentieth of our time
            return is_tampered
        return (status.st_ctime_ns, status.st_size) != (began.st_ctime_ns, began.st_size) and not is_live(
            now.path
        )

    def reaches(self, before: float) -> bool:
        return before <= self._ceiling and (
            self._floor == -math.inf or sum(row["id"] < before for row in self._rows) > PAGE_ROWS
        )

    def view(self, settings: Settings, before: float, most: int) -> dict[str, Any]:
        reader, is_loading = self.reader, self._read_on()
        on_timeline = [row for row in reader.unfinished.values() if self._at_any_time(row)]
        unfinished = list(filter(self._wanted, on_timeline))
        rows = _newest((row for row in (*self._rows, *unfinished) if row["id"] < before), PAGE_ROWS + 1)
        is_known = not is_loading or reader.verdict.state == "tampered"
        return {
            **overview(settings, self._summary, [reader], most, unfinished),
            "verdict": asdict(reader.verdict) if is_known else None,
            "live": reader.chain.is_live,
            "loading": reader.chain.offset / max(reader.path.stat().st_size, 1) if is_loading else None,
            "timeline": self._timeline.as_data(on_timeline),
            "rows": rows[:PAGE_ROWS],
            "has_older": len(rows) > PAGE_ROWS,
        }

    def _read_on(self) -> bool:
        """Whether there is more."""
        deadline, unfinished = time.monotonic() + _SLICE_SECONDS, self.reader.unfinished
        for row in self.reader.changes():
            if row["id"] not in unfinished and self._at_any_time(row):
                self._add(row)
            if time.monotonic() > deadline:
                return True
        return False

    def _add(self, row: Row) -> None:
        if row["kind"] != "dns":
            self._timeline.add(row)
        if self._wanted(row):
            self._summary.add(row)
            if self._floor < row["id"] < self._ceiling and (self._with_dns or row["kind"] != "dns"):
                self._rows.append(row)
                if len(self._rows) >= 2 * _KEPT_ROWS:
                    self._rows = _newest(self._rows, _KEPT_ROWS)
                    self._floor = self._rows[-1]["id"]


def _newest(rows: Iterable[Row], count: int) -> list[Row]:
    return heapq.nlargest(count, list(rows)[::-1], key=lambda row: row["id"])


@lru_cache(maxsize=64)
def _second(text: str) -> int:
    with suppress(ValueError):
        return int(datetime.fromisoformat(f"{text}Z").timestamp())
    return 0
