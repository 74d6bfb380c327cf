"""`keyless log`, and `keyless ui`."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from keyless.advice.overview import overview
from keyless.cli import flags
from keyless.cli.console import NO, Command, JsonFlag, group
from keyless.cli.reading import Logs, open_run
from keyless.cli.table import print_columns, print_csv, print_summary, print_table
from keyless.host import runs
from keyless.host.text import counted, printable, say, size
from keyless.spec.errors import UsageError
from keyless.spec.settings import configure
from keyless_gateway import (
    Filter,
    Summary,
    follow as follow_log,
    is_live,
    public_pem,
    signing_key,
    verify as verify_log,
)
from keyless_policies.values import parse_seconds

_LINES_SHOWN = 50


class _ShowByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or args[0] not in (*self.commands, "--help"):
            args = ["show", *args]
        return super().parse_args(ctx, args)


app = group(
    "Read audit logs. `keyless log [FILE|RUN]` shows one, and takes --all, --json, --csv, --follow and filters: "
    "see `keyless log show --help`.",
    _ShowByDefault,
)


def _complete_run(start: str) -> list[str]:
    logs = runs.all_logs(configure().settings)[-50:]
    return [
        name for log in logs for name in (runs.given_name(log), log.stem) if name and name.startswith(start)
    ]


Run = Annotated[
    str | None,
    typer.Argument(metavar="[FILE|RUN]", help="Default: the last run.", autocompletion=_complete_run),
]
Key = Annotated[
    Path | None, typer.Option("--key", metavar="FILE", help="The public key. Default: this machine's.")
]
_many = partial(flags.option, list[str] | None, "Filters")
_one = partial(flags.option, str | None, "Filters")
_reading = flags.with_options(
    table={
        "every": flags.option(
            bool | None, "Filters", "Every run, or every start of the sandbox that is named.", None, "--all"
        ),
        "denied": flags.option(bool | None, "Filters", "Only refusals.", None, "--denied"),
        "host": _many("Only this host or pattern.", "HOST", "--host"),
        "secret": _many("Only what carried this secret.", "NAME"),
        "program": _many("Only what claims to be this program.", "NAME"),
        "search": _one("Only rows that have each of these.", "WORDS"),
        "since": _one("Such as 15m, or a date and time (UTC).", "T"),
        "until": _one("Only what came before that.", "T"),
        "key": Key,
    }
)


def _chosen(
    run: str | None, every: bool | None, key: Path | None, denied: bool | None, **filters: Any
) -> tuple[Filter, Logs]:
    return Filter.parse("deny" if denied else "", **filters), Logs(run, bool(every), key)


@app.command(cls=Command)
@_reading
def show(
    run: Run = None,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe in a spreadsheet.")] = False,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until the run ends.")] = False,
    **options: Any,
) -> None:
    """Show a run's requests. This is the default."""
    every = bool(options["every"])
    if (as_json and as_csv) or (every and follow):
        raise UsageError(f"choose one of {'--all and --follow' if every and follow else '--json and --csv'}")
    wanted, logs = _chosen(run, **options)
    rows = (
        {**row, "run": reader.path.stem} if every else row
        for reader in logs
        for row in filter(wanted, follow_log(reader) if follow else reader.rows())
    )
    sys.stdout.reconfigure(line_buffering=follow, write_through=False)  # type: ignore[union-attr]
    if as_json:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
    elif as_csv:
        print_csv(rows)
    elif not print_table(rows, live=not every and is_live(logs.paths[0]), with_run=every):
        say("no row matches" if wanted != Filter() or every else "that run had no network traffic")
    logs.conclude(in_output=not (as_json or as_csv))


@app.command(cls=Command)
@_reading
def summary(
    run: Run = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Show what to look at first, then totals, costs, pushes, tool calls, answers, commands and changed files."""
    wanted, logs = _chosen(run, **options)
    found, readers = Summary(), []
    for reader in logs:
        readers += [reader] * (wanted == Filter())
        reader.on_event = lambda event: found.add_event(event) if wanted.takes_event(event) else None
        found.add_all(filter(wanted, reader.rows()))
    data = overview(logs.settings, found, readers, None if as_json else _LINES_SHOWN)
    if as_json:
        print(
            json.dumps(
                {
                    **data,
                    "logs": [{"run": name, **asdict(verdict)} for name, verdict in logs.verdicts.items()],
                }
            )
        )
    else:
        print(
            *map(printable, logs.warnings() or ["Sealed: every record is as it was written."]), "", sep="\n"
        )
        if wanted != Filter():
            print(f"Of what the filter matches: {counted(data['totals']['requests'], 'request')}.")
        print_summary(data)
    logs.conclude(was_said=not as_json)


@app.command(cls=Command)
@_reading
def export(
    form: Annotated[
        str, typer.Option("--format", metavar="har|mitmproxy|ocsf", help="For browsers, mitmweb or a SIEM.")
    ],
    run: Run = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="A new, private file.")
    ] = None,
    **options: Any,
) -> None:
    """Write a log in another tool's format. Headers and bodies are there if the run had --capture."""
    from keyless.cli.exporting import export_logs

    wanted, logs = _chosen(run, **options)
    export_logs(logs, wanted, form.strip().lower(), output)
    logs.conclude()


@app.command(cls=Command)
def verify(run: Run = None, key: Key = None, as_json: JsonFlag = False) -> None:
    """Check that a log is whole and sealed. Exits with 1 if it is not."""
    if not (reader := open_run(run, key)).key:
        raise UsageError(
            "this machine has signed no log: pass --key with what `keyless log key` prints where it was written"
        )
    verdict = verify_log(reader.path, reader.key)
    print(
        json.dumps(asdict(verdict))
        if as_json
        else printable(f"{verdict.state}: {reader.path}: {verdict.message}")
    )
    raise typer.Exit(0 if verdict.state == "sealed" else NO)


@app.command(cls=Command)
def key() -> None:
    """Print the public key that verifies this machine's logs."""
    print(public_pem(signing_key(configure().settings.state_folder("keys")).public_key()), end="")


@app.command(cls=Command)
def ls(as_json: JsonFlag = False) -> None:
    """List past runs."""
    key = runs.public_key(settings := configure().settings)
    rows = [runs.describe(settings, log, key) for log in runs.all_logs(settings)]
    if as_json:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
        return
    shown = [{**row, "size": size(row["size"]), "command": row["command"][:60]} for row in rows]
    print_columns(["run", "name", "state", "size", "command"], shown)


@app.command(cls=Command)
def name(
    run: Annotated[str, typer.Argument(metavar="RUN", autocompletion=_complete_run)],
    name: Annotated[str, typer.Argument(metavar="NAME")],
) -> None:
    """Name a run. `prune` then keeps it."""
    runs.give_name(settings := configure().settings, runs.find_log(settings, run), name)


@app.command(cls=Command)
def prune(
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Such as 30d.")] = None,
    keep: Annotated[int | None, typer.Option(metavar="N", min=0, help="Keep the newest N.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
) -> None:
    """Delete old runs' logs, except those that are named, running, or were written with --audit."""
    if older_than is None and keep is None:
        raise UsageError("say which runs to delete, with --older-than 30d or --keep 100")
    try:
        logs = runs.prunable(configure().settings, keep or 0, parse_seconds(older_than or "0"))
    except ValueError as error:
        raise UsageError(f"--older-than: {error}") from None
    for log in logs:
        print(printable(log.stem)) if dry_run else runs.delete(configure().settings, log)
    say(f"{'would delete' if dry_run else 'deleted'} {counted(len(logs), 'run')}")


def ui(
    run: Run = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: a free one.", show_default=False)] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
    key: Key = None,
) -> None:
    """Show audit logs in a browser, and steer live runs. It is served on loopback until you press Ctrl-C."""
    from keyless.viewer.server import serve

    settings = configure().settings
    serve(settings, runs.find_log(settings, run) if run else None, key, port, browser=browser)
