"""Reads a log while it is being written."""

import time
from collections.abc import Iterator
from pathlib import Path

from keyless_gateway.audit.reader import MAX_LINE_BYTES, Record, Row, is_live, new_row, opened, parse_record

_POLL_SECONDS = 0.1
_SHOWN_OPEN_AFTER_SECONDS = 0.5


class Tail:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.unfinished: dict[int, Row] = {}
        self._lines = 0

    def changed_rows(self) -> Iterator[Row]:
        """Each row as it begins and again as it ends, from where the last call left off."""
        for record in self._records():
            record_type = record.pop("type")
            if record_type in ("begin", "row"):
                row = new_row(record)
                if record_type == "begin":
                    self.unfinished[row["id"]] = row
                yield row
            elif record_type == "end" and record["id"] in self.unfinished:
                yield self.unfinished.pop(record["id"]) | record

    def _records(self) -> Iterator[Record]:
        with opened(self.path) as file:
            file.seek(self.offset)
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n") or len(line) == MAX_LINE_BYTES:
                record = parse_record(line, self._lines + 1, self.path)
                self.offset, self._lines = self.offset + len(line), self._lines + 1
                if record:
                    yield record


def follow(path: Path) -> Iterator[Row]:
    """Rows as they end, until the run does. One that stays open comes twice: first with no `ms`."""
    tail = Tail(path)
    unshown: dict[int, float] = {}
    while True:
        live = is_live(path)
        for row in tail.changed_rows():
            if row["id"] in tail.unfinished:
                unshown[row["id"]] = time.monotonic() + _SHOWN_OPEN_AFTER_SECONDS
            else:
                unshown.pop(row["id"], None)
                yield row
        for number in [number for number, due in unshown.items() if not live or due < time.monotonic()]:
            del unshown[number]
            yield tail.unfinished[number]
        if not live:
            return
        time.sleep(_POLL_SECONDS)
