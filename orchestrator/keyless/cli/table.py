"""Tables. Those of audit rows have fixed widths, so that rows print as they are read."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import typer

from keyless.host.text import dollars, printable, size
from keyless_gateway import FIELDS, Row

_HEADINGS = {
    "kind": "finding",
    "program": "program (as claimed)",
    "cost_usd": "cost",
    "file": "file (not signed)",
}
_RUN = "{:<23}  {:<10}  "
_FURTHER = (
    "carried",
    "program",
    "model",
    "input_tokens",
    "output_tokens",
    "cost_usd",
    "refs",
    "tool",
    "answered_by",
    "unverified",
    "run",
)
_LINE = "{:<8}  {:<7}  {:>6}  {:>8}  {:>8}  {}"
# Where a spreadsheet would start a formula. Some split cells at semicolons.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[=+@-])')


def print_columns(
    names: Sequence[str], rows: Iterable[Mapping[str, object]], heading: Callable[[str], str] = str.upper
) -> None:
    """A short list, with columns as wide as their content."""
    cells = [[printable(heading(name)) for name in names]]
    cells += [[printable("" if row[name] is None else row[name]) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_summary(data: Mapping[str, Any]) -> None:
    shown: dict[str, Callable[[Any], str]] = {
        "sent": size,
        "received": size,
        "cost_usd": dollars,
        "review": lambda is_so: "tools run it unasked" * is_so,
    }
    if not data["findings"]:
        print("No misdirected secret, foreign credential, scrubbed echo, odd DNS name or large upload.")
    for name, rows in data.items():
        if isinstance(rows, list) and rows:
            print(end="" if name == "findings" else "\n")
            rows = [
                {key: value for key, value in row.items() if any(each[key] for each in rows)} for row in rows
            ]
            rows = [
                {
                    _HEADINGS.get(key, key): value if value is None else shown.get(key, str)(value)
                    for key, value in row.items()
                }
                for row in rows
            ]
            print_columns(list(rows[0]), rows)
            if more := data["more"].get(name):
                print(f"and {more} more, which --json lists")


def print_table(rows: Iterable[Row], *, live: bool = False, with_run: bool = False) -> int:
    """Returns how many there were."""
    coloured, count = sys.stdout.isatty(), 0
    for count, row in enumerate(rows, 1):
        if count == 1:
            print(
                _RUN.format("RUN", "DATE") * with_run
                + _LINE.format("UTC", "VERDICT", "STATUS", "SENT", "RECEIVED", "REQUEST")
            )
        line = printable(_RUN.format(row.get("run", ""), row["time"][:10]) * with_run + _line(row, live))
        colour = "red" if row["verdict"] == "deny" else "yellow" if row.get("error") else None
        print(typer.style(line, fg=colour, dim=row["kind"] == "dns") if coloured else line)
    return count


def print_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(names := (*FIELDS, *_FURTHER))
    for row in rows:
        tokens = {f"{way}_tokens": count for way, count in (row.get("tokens") or {}).items()}
        writer.writerow([_cell(tokens.get(name, row.get(name))) for name in names])


def _cell(value: object) -> object:
    text = " ".join(value) if isinstance(value, list) else value
    return _FORMULA.sub(r"\1'", printable(text)) if isinstance(text, str) else text


def _line(row: Row, live: bool) -> str:
    has_bytes = row["kind"] != "dns" and row["verdict"] == "allow"
    counts = [size(row[name]) if has_bytes and row[name] is not None else "" for name in ("sent", "received")]
    port = f":{row['port']}" if row["port"] not in (None, 443) else ""
    request = f"{row['method'] or str(row['kind']).upper()} {row['host']}{port}{row['path'] or ''}"
    notes = [
        row.get("unverified") and "UNVERIFIED",
        row["reason"] if row["verdict"] == "deny" else None,
        row["secrets"] and f"with {', '.join(row['secrets'])}",
        row.get("refs") and " ".join(row["refs"][:10]),
        row.get("tool") and f"tool {row['tool']}",
        row.get("model") and row["model"] + (f" {dollars(row['cost_usd'])}" if row.get("cost_usd") else ""),
        row.get("answered_by") and f"answered by {row['answered_by']}",
        row.get("program") and f"claims to be {row['program']}",
        row["scrubbed"] and f"{row['scrubbed']} scrubbed",
        row.get("error") or (("open" if live else "unfinished") if row["ms"] is None else None),
    ]
    request += f"  [{'; '.join(filter(None, notes))}]" if any(notes) else ""
    return _LINE.format(str(row["time"])[11:19], str(row["verdict"]), row["status"] or "", *counts, request)
