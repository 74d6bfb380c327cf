"""`keyless diff`."""

import json
from typing import Annotated

import typer

from keyless.cli.console import run_async
from keyless.host import runs
from keyless.host.files import read_record
from keyless.host.text import printable, say
from keyless.library.named.records import Place
from keyless.spec.settings import configure
from keyless.workspaces.changes import Changes


def diff(
    run: Annotated[str | None, typer.Argument(metavar="[NAME|RUN]", help="Default: the last run.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the files and commits that a sandbox changed."""
    from keyless.library.named.remote import RemoteSandbox

    settings = configure().settings
    log = runs.find_log(settings, run)
    header = runs.open_log(settings, log, None).header
    if name := header.get("name"):
        run_async(RemoteSandbox(Place.of(settings, name).socket, header["run"]).catch_up, True)
    changes = read_record(runs.changes_file(settings, header["run"]), Changes)
    replaced, risky = runs.replaced_files(settings, header["run"]), changes.run_unasked() if changes else []
    if as_json:
        found = {
            **vars(changes or Changes()),
            "run_unasked": risky,
            "replaced": str(replaced) if replaced.exists() else None,
        }
        return print(json.dumps(found))
    if not changes:
        return say(f"the run {header['run']} shared no folder, or has not ended")
    for line in changes.commits:
        print(printable(f"commit   {line}"))
    for path, how in changes.files.items():
        print(printable(f"{how:8} {path}") + "  (tools run or obey this unasked)" * (path in risky))
    for note in changes.notes:
        say(note)
    if replaced.exists():
        say(f"what the copy overwrote or deleted is kept in {replaced}")
    if not (changes.files or changes.commits):
        say("nothing changed")
