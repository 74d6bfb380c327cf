"""Tables. Those of audit rows have fixed widths, so that rows print as they are read."""

import csv
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

import typer

from keyless.host.text import printable, size
from keyless_gateway import FIELDS, Row

_LINE = "{:<8}  {:<7}  {:>6}  {:>8}  {:>8}  {}"
# Where a spreadsheet would start a formula. Some split cells at semicolons.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[=+@-])')


def print_columns(names: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """A short list, with columns as wide as their content."""
    cells = [[name.upper() for name in names]]
    cells += [[printable("" if row[name] is None else row[name]) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_table(rows: Iterable[Row], *, live: bool = False) -> int:
    """Returns how many there were."""
    coloured, count = sys.stdout.isatty(), 0
    for count, row in enumerate(rows, 1):
        if count == 1:
            print(_LINE.format("UTC", "VERDICT", "STATUS", "SENT", "RECEIVED", "REQUEST"))
        line = printable(_line(row, live))
        colour = "red" if row["verdict"] == "deny" else "yellow" if row.get("error") else None
        print(typer.style(line, fg=colour, dim=row["kind"] == "dns") if coloured else line)
    return count


def print_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(FIELDS)
    writer.writerows([_cell(row[name]) for name in FIELDS] for row in rows)


def _cell(value: object) -> object:
    text = " ".join(value) if isinstance(value, list) else value
    return _FORMULA.sub(r"\1'", printable(text)) if isinstance(text, str) else text


def _line(row: Row, live: bool) -> str:
    has_bytes = row["kind"] != "dns" and row["verdict"] == "allow"
    counts = [size(row[name]) if has_bytes and row[name] is not None else "" for name in ("sent", "received")]
    port = f":{row['port']}" if row["port"] not in (None, 443) else ""
    request = f"{row['method'] or str(row['kind']).upper()} {row['host']}{port}{row['path'] or ''}"
    notes = [
        row["reason"] if row["verdict"] == "deny" else None,
        row["secrets"] and f"with {', '.join(row['secrets'])}",
        row["scrubbed"] and f"{row['scrubbed']} scrubbed",
        row.get("error") or (("open" if live else "unfinished") if row["ms"] is None else None),
    ]
    request += f"  [{'; '.join(filter(None, notes))}]" if any(notes) else ""
    return _LINE.format(str(row["time"])[11:19], str(row["verdict"]), row["status"] or "", *counts, request)
