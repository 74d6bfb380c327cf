"""Reads an audit log back as one row per exchange, in bounded memory."""

import fcntl
import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from keyless_gateway.audit.writer import FORMAT
from keyless_gateway.errors import AuditError

type Record = dict[str, Any]
type Row = dict[str, Any]

MAX_LINE_BYTES = 8 * 1024**2
# How many later rows wait for a long exchange to end, before they go ahead of it.
_REORDER_ROWS = 1000

FIELDS = (
    *("time", "sandbox", "phase", "kind", "host", "port", "method", "path", "verdict", "reason", "rule"),
    *("status", "sent", "received", "ms", "secrets", "scrubbed"),
)
_EMPTY_ROW = {**dict.fromkeys(FIELDS), "scrubbed": 0}
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(
        (*FIELDS, "message", "error", "failure", "detail", "address", "tool", "model", "answered_by"), (str,)
    ),
    **dict.fromkeys(("id", "port", "status", "sent", "received", "scrubbed"), (int,)),
    **dict.fromkeys(
        ("secrets", "carried", "unswapped", "advice", "lfs", "graphql", "mutations", "refs"), (list,)
    ),
    **dict.fromkeys(("ms", "cost_usd"), (int, float)),
    "tokens": (dict,),
}


def read_rows(path: Path) -> Iterator[Row]:
    return rows(read_records(path))


def read_records(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if record := parse_record(line, number, path):
            yield record


def read_lines(path: Path) -> Iterator[bytes]:
    with opened(path) as file:
        if not file.peek(1):
            raise AuditError(f"{path} is empty, so it is not a keyless audit log")
        while line := file.readline(MAX_LINE_BYTES):
            yield line


def opened(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from None


def is_live(path: Path) -> bool:
    """Whether its run is still writing it."""
    with suppress(OSError), path.open("rb") as file:
        try:
            # A writer takes its lock before its first byte, and must not find us holding one.
            if path.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def new_row(record: Record) -> Row:
    return {**_EMPTY_ROW, "secrets": [], **record}


def parse_record(line: bytes, number: int, path: Path) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if number == 1:
        if not isinstance(record, dict) or record.get("type") != "run":
            raise AuditError(f"{path} is not a keyless audit log: its first line does not describe a run")
        if record.get("format") != FORMAT:
            raise AuditError(f"{path} has log format {record.get('format')!r}: upgrade keyless to read it")
    if isinstance(record, dict) and _is_whole(record):
        record.pop("n", None)
        record.pop("hash", None)
        return record
    being_written = not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES
    if being_written or not line.strip():
        return None
    raise AuditError(f"{path}:{number}: this line is not an audit record; the file was edited or damaged")


def _is_whole(record: Record) -> bool:
    if record.get("type") not in ("begin", "end", "row"):
        return isinstance(record.get("type"), str)
    for name, value in record.items():
        if value is not None and type(value) not in _TYPES.get(name, (type(value),)):
            return False
    needed = ("id",) if record["type"] == "end" else ("id", "time", "host")
    return None not in map(record.get, needed) and all(
        type(name) is str for name in record.get("secrets", ()) or ()
    )


def rows(records: Iterable[Record]) -> Iterator[Row]:
    """Rows come in the order their exchanges began, except that a very long one comes when it ends."""
    waiting: deque[Row] = deque()
    unfinished: dict[int, Row] = {}
    overtaken: set[int] = set()
    for record in records:
        record_type = record.pop("type")
        if record_type in ("begin", "row"):
            waiting.append(row := new_row(record))
            if record_type == "begin":
                unfinished[row["id"]] = row
        elif record_type == "end" and record["id"] in unfinished:
            (row := unfinished.pop(record["id"])).update(record)
            if row["id"] in overtaken:
                overtaken.remove(row["id"])
                yield row
        while waiting and (waiting[0]["id"] not in unfinished or len(waiting) > _REORDER_ROWS):
            if (row := waiting.popleft())["id"] in unfinished:
                overtaken.add(row["id"])
            else:
                yield row
    yield from (unfinished[number] for number in sorted(overtaken))
    yield from waiting
