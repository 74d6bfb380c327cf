"""`keyless log`, and `keyless ui`."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from keyless.cli.console import NO, Command, JsonFlag, group
from keyless.cli.table import print_columns, print_csv, print_table
from keyless.host import runs
from keyless.host.text import counted, printable, say, size
from keyless.spec.errors import UsageError
from keyless.spec.settings import configure
from keyless_gateway import (
    AuditError,
    Filter,
    Review,
    follow as follow_log,
    is_live,
    public_pem,
    read_public_key,
    read_rows,
    signing_key,
    verify as verify_log,
)
from keyless_policies.values import parse_seconds

_HOSTS_SHOWN = 50


class _ShowByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or args[0] not in (*self.commands, "--help"):
            args = ["show", *args]
        return super().parse_args(ctx, args)


app = group(
    "Read audit logs. `keyless log [FILE|RUN]` shows one, and takes --json, --csv, --follow, --denied, --host, "
    "--secret and --since.",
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
Denied = Annotated[bool, typer.Option("--denied", help="Only refusals.")]
Hosts = Annotated[list[str] | None, typer.Option("--host", metavar="HOST", help="Only this host or pattern.")]
Secrets = Annotated[
    list[str] | None, typer.Option("--secret", metavar="NAME", help="Only what carried this secret.")
]
Since = Annotated[
    str | None, typer.Option("--since", metavar="T", help="Such as 15m, or a date and time (UTC).")
]


@app.command(cls=Command)
def show(
    run: Run = None,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe in a spreadsheet.")] = False,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until the run ends.")] = False,
    denied: Denied = False,
    host: Hosts = None,
    secret: Secrets = None,
    since: Since = None,
) -> None:
    """Show a run's requests. This is the default."""
    if as_json and as_csv:
        raise UsageError("choose one of --json and --csv")
    wanted, path = Filter.parse(denied, host, secret, since), _find(run)
    rows = filter(wanted, follow_log(path) if follow else read_rows(path))
    sys.stdout.reconfigure(line_buffering=follow, write_through=False)  # type: ignore[union-attr]
    if as_json:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
    elif as_csv:
        print_csv(rows)
    elif not print_table(rows, live=is_live(path)):
        say("no row matches" if wanted != Filter() else "that run had no network traffic")
    sys.stdout.flush()


@app.command(cls=Command)
def summary(
    run: Run = None,
    as_json: JsonFlag = False,
    denied: Denied = False,
    host: Hosts = None,
    secret: Secrets = None,
    since: Since = None,
) -> None:
    """Show what to look at first, then totals by host and by secret."""
    review = Review()
    for row in filter(Filter.parse(denied, host, secret, since), read_rows(_find(run))):
        review.add(row)
    if as_json:
        return print(json.dumps(review.as_data()))
    data = review.as_data(_HOSTS_SHOWN)
    for row in (row for rows in data.values() for row in rows):
        row |= {name: size(row[name]) for name in ("sent", "received") if row.get(name) is not None}
    if data["findings"]:
        print_columns(
            ["finding", "host", "count", "sent", "detail"],
            [{**row, "finding": row["kind"]} for row in data["findings"]],
        )
    else:
        print("No misdirected secret, foreign credential, scrubbed echo, odd DNS name or large upload.")
    print()
    print_columns(["host", "requests", "refused", "sent", "received"], data["hosts"])
    if len(review.hosts) > _HOSTS_SHOWN:
        print(f"and {len(review.hosts) - _HOSTS_SHOWN} more, which --json lists")
    if data["secrets"]:
        print()
        print_columns(["secret", "host", "requests", "sent", "received"], data["secrets"])


@app.command(cls=Command)
def verify(
    run: Run = None,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The public key. Default: this machine's.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a log is whole and sealed. Exits with 1 if it is not."""
    path, folder = _find(run), configure().settings.state_dir / "keys"
    if not key and not (folder / "audit.key").exists():
        raise UsageError(
            "this machine has signed no log: pass --key with what `keyless log key` prints where it was written"
        )
    verdict = verify_log(path, read_public_key(key) if key else signing_key(folder).public_key())
    print(
        json.dumps(asdict(verdict)) if as_json else printable(f"{verdict.state}: {path}: {verdict.message}")
    )
    raise typer.Exit(0 if verdict.state == "sealed" else NO)


@app.command(cls=Command)
def key() -> None:
    """Print the public key that verifies this machine's logs."""
    print(public_pem(signing_key(configure().settings.state_folder("keys")).public_key()), end="")


@app.command(cls=Command)
def ls(as_json: JsonFlag = False) -> None:
    """List past runs."""
    rows = [runs.describe(log) for log in runs.all_logs(configure().settings)]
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
    runs.give_name(configure().settings, _find(run), name)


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
) -> None:
    """Show audit logs in a browser, served on loopback until you press Ctrl-C."""
    from keyless.viewer.server import serve

    serve(configure().settings, _find(run) if run else None, port, browser=browser)


def _find(run: str | None) -> Path:
    path = runs.find_log(configure().settings, run)
    with suppress(AuditError, OSError):
        if path.is_file() and runs.header_of(path).get("partial"):
            say(
                "this log is partial: nothing confined its run, so it holds only what was sent through the proxy"
            )
    return path
