"""Reads a log while it is being written."""

import time
from collections.abc import Iterator

from keyless_gateway.audit.reader import Reader
from keyless_gateway.audit.records import Row

_POLL_SECONDS = 0.1
_SHOWN_OPEN_AFTER_SECONDS = 0.5


def follow(reader: Reader) -> Iterator[Row]:
    """Rows as they end, until the run does or the log breaks. One that stays open comes twice: first with no `ms`."""
    unshown: dict[int, float] = {}
    while True:
        for row in reader.changes():
            if row["id"] in reader.unfinished:
                unshown[row["id"]] = time.monotonic() + _SHOWN_OPEN_AFTER_SECONDS
            else:
                unshown.pop(row["id"], None)
                yield row
        verdict = reader.verdict
        goes_on = reader.chain.is_live and (verdict.state != "tampered" or verdict.may_be_foreign)
        for number in [number for number, due in unshown.items() if not goes_on or due < time.monotonic()]:
            del unshown[number]
            yield reader.unfinished[number]
        if not goes_on:
            break
        time.sleep(_POLL_SECONDS)
