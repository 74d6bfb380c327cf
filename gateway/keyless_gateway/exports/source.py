"""One log, as an export reads it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from keyless_gateway import limits
from keyless_gateway.audit.filters import Filter
from keyless_gateway.audit.reader import Reader
from keyless_gateway.audit.records import Row
from keyless_gateway.audit.verify import verify


class Source:
    def __init__(self, reader: Reader, wanted: Filter, captures: Path | None) -> None:
        self.reader, self.wanted = reader, wanted
        self.verdict = verify(reader.path, reader.key)  # beforehand too, so that each entry can carry it
        self.run = str(reader.header.get("run") or reader.path.name)
        self.changed = self.missing = 0  # of its captures
        self._captures = captures

    def rows(self) -> Iterator[Row]:
        return filter(self.wanted, self.reader.rows())

    def capture_of(self, row: Row) -> dict[str, Any] | None:
        """Only if it is as the row's digest says."""
        if "capture" not in row:
            return None
        if (place := row["capture"]) and self._captures and self._captures.exists():
            with (
                suppress(OSError, ValueError, TypeError, KeyError, OverflowError),
                self._captures.open("rb") as file,
            ):
                file.seek(place["at"])
                line = file.read(min(max(place["bytes"], 0), 8 * limits.CAPTURED_BODY_BYTES))
                if hashlib.sha256(line).hexdigest() == place["sha256"]:
                    return dict(json.loads(line))
            self.changed += 1
        else:
            self.missing += 1
        return None


def seconds_of(time: object) -> float:
    with suppress(ValueError):
        return max(datetime.fromisoformat(str(time)[:23]).replace(tzinfo=UTC).timestamp(), 0)
    return 0
