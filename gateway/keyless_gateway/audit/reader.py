"""Reads a log back as one row per exchange, in bounded memory, and verifies it on the way."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from keyless_gateway.audit.records import FIELDS, Record, Row, parse_record
from keyless_gateway.audit.verify import Chain, Verdict
from keyless_gateway.audit.writer import FORMAT
from keyless_gateway.errors import AuditError

# How many later rows wait for a long exchange to end, before they go ahead of it.
_REORDER_ROWS = 1000
_EMPTY_ROW = {**dict.fromkeys(FIELDS), "scrubbed": 0}


class Reader:
    """It passes over what is no record, and marks as `unverified` a row that breaks the chain. So ask for its verdict."""

    def __init__(self, path: Path, key: Ed25519PublicKey | None = None, *, is_ours: bool = False) -> None:
        self.path, self.key = path, key
        self.header = _header_of(path)
        self.chain = Chain(path, key, is_ours=is_ours)
        self.unfinished: dict[int, Row] = {}
        self.on_event: Callable[[Record], None] = lambda event: None

    @property
    def verdict(self) -> Verdict:
        return self.chain.verdict

    @property
    def has_true_header(self) -> bool:
        """By the signature that follows it."""
        start = Chain(self.path, self.key)
        return len(list(islice(start.lines(), 2))) == 2 and start.verdict.state != "tampered"

    def changes(self) -> Iterator[Row]:
        """Each row as it begins, and the same one as it ends. It goes on from where the last call left off."""
        unfinished, chain = self.unfinished, self.chain
        for line, is_linked in chain.lines():
            if not (record := parse_record(line)):
                chain.condemn(f"record {chain.count} was edited", chain.count)
                continue
            if not is_linked:
                record["unverified"] = True
            if (kind := record.pop("type")) == "row" or kind == "begin":
                row = {**_EMPTY_ROW, "secrets": [], **record}
                if row["id"] in unfinished:  # only in a forged log
                    row["id"] = -chain.count
                if kind == "begin":
                    unfinished[row["id"]] = row
                yield row
            elif kind == "end" and record["id"] in unfinished:
                (row := unfinished.pop(record["id"])).update(record)
                yield row
            elif kind == "event":
                self._see(record)

    def rows(self) -> Iterator[Row]:
        """In the order that their exchanges began, except that a very long one comes when it ends."""
        waiting, unfinished, begun, overtaken = deque[Row](), self.unfinished, set[int](), set[int]()
        for row in self.changes():
            if (number := row["id"]) in overtaken:
                overtaken.remove(number)
                yield row
            elif number in begun:
                begun.remove(number)
            elif waiting or number in unfinished:
                waiting.append(row)
                begun.update(unfinished.keys() & {number})
            else:
                yield row
            while waiting and (waiting[0]["id"] not in begun or len(waiting) > _REORDER_ROWS):
                if (first := waiting.popleft())["id"] in begun:
                    begun.remove(first["id"])
                    overtaken.add(first["id"])
                else:
                    yield first
        yield from (unfinished[number] for number in sorted(overtaken))
        yield from waiting

    def whole_rows(self) -> Iterator[Row]:
        """For whatever acts on them. Raises AuditError after the last, if the log was tampered with."""
        yield from self.rows()
        if (verdict := self.verdict).state == "tampered" and not verdict.may_be_foreign:
            raise AuditError(
                f"{self.path}:{verdict.record}: {verdict.message}: the file was changed or damaged"
            )

    def _see(self, event: Record) -> None:
        match event:
            case {"event": "secrets", "id": int(number), "secrets": list(names)} if number in self.unfinished:
                self.unfinished[number]["secrets"] = list(map(str, names))
            case _:
                self.on_event(event)


def read_rows(path: Path) -> Iterator[Row]:
    return Reader(path).whole_rows()


def _header_of(path: Path) -> Record:
    """Empty if it is lost, and the file still looks like a log."""
    first, *next_ones = [line for line, _ in islice(Chain(path, None).lines(), 3)] or [b""]
    if (header := parse_record(first)) and header["type"] == "run":
        if header.get("format") != FORMAT:
            raise AuditError(f"{path} has log format {header.get('format')!r}: upgrade keyless to read it")
        return header
    if not any(line.startswith(b'{"n":') and parse_record(line) for line in next_ones):
        raise AuditError(f"{path} is not a keyless audit log: its first line does not describe a run")
    return {}
