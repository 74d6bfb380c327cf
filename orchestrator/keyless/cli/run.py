"""`keyless run`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from keyless.cli import flags

Words = Annotated[list[str] | None, typer.Argument(metavar="[-- CMD...]", help="Default: a shell.")]


@flags.with_options()
def run(command: Words = None, **options: Any) -> None:
    """Run one command in a fresh sandbox, which is removed afterwards.

    Exits with the command's code: 124 on time-out, 137 on out-of-memory, 125 if keyless itself failed.
    """
    plan = replace(flags.plan_from(options), command=command or ())
    import trio

    from keyless.cli.foreground import run_in_foreground

    raise typer.Exit(trio.run(run_in_foreground, plan, bool(options["quiet"])))
