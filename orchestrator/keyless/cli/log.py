"""`keyless log`."""

import json
from typing import Annotated

import typer

from keyless import runs
from keyless.cli.table import print_table
from keyless.settings import configure
from keyless_gateway.audit.reader import read_rows


def log(
    run: Annotated[str | None, typer.Argument(metavar="[FILE|RUN]", help="Default: the last run.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")] = False,
) -> None:
    """Show a run's audit log."""
    rows = read_rows(runs.find_log(configure().settings, run))
    if as_json:
        for row in rows:
            print(json.dumps(row))
    else:
        print_table(rows)
