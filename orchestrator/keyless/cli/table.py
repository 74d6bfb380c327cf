"""Audit rows as a table. Columns have fixed widths, so that rows print as they are read."""

import sys
from collections.abc import Iterable, Mapping, Sequence

import typer

from keyless.text import printable, size
from keyless_gateway.audit.reader import Row

_LINE = "{:<8}  {:<7}  {:>6}  {:>8}  {:>8}  {}"


def print_columns(names: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """A short list, with columns as wide as their content."""
    cells = [[name.upper() for name in names]]
    cells += [[printable("" if row[name] is None else row[name]) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_table(rows: Iterable[Row]) -> None:
    coloured = sys.stdout.isatty()
    for number, row in enumerate(rows):
        if not number:
            print(_LINE.format("UTC", "VERDICT", "STATUS", "SENT", "RECEIVED", "REQUEST"))
        line = printable(_line(row))
        colour = "red" if row["verdict"] == "deny" else "yellow" if row.get("error") else None
        print(typer.style(line, fg=colour, dim=row["kind"] == "dns") if coloured else line)


def _line(row: Row) -> str:
    is_http = row["method"] is not None
    counts = [size(row[name]) if is_http and row[name] is not None else "" for name in ("sent", "received")]
    port = f":{row['port']}" if row["port"] not in (None, 443) else ""
    request = f"{row['method'] or str(row['kind']).upper()} {row['host']}{port}{row['path'] or ''}"
    notes = [
        row["reason"] if row["verdict"] == "deny" else None,
        row["secrets"] and f"with {', '.join(row['secrets'])}",
        row["scrubbed"] and f"{row['scrubbed']} scrubbed",
        row.get("error") or ("unfinished" if row["ms"] is None else None),
    ]
    request += f"  [{'; '.join(filter(None, notes))}]" if any(notes) else ""
    return _LINE.format(str(row["time"])[11:19], str(row["verdict"]), row["status"] or "", *counts, request)
