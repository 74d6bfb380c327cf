"""`keyless run`."""

from typing import Annotated

import typer

from keyless.cli import flags


def run(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- CMD...]", help="Default: a shell.")
    ] = None,
    policy: flags.PolicyFile = None,
    use: flags.Use = None,
    allow: flags.Allow = None,
    secret: flags.Secret = None,
    mode: flags.Mode = None,
    image: flags.Image = None,
    env: flags.Env = None,
    timeout: flags.Timeout = None,
    root: flags.Root = None,
    cap: flags.Cap = None,
    memory: flags.Memory = None,
    swap: flags.Swap = None,
    cpus: flags.Cpus = None,
    pids: flags.Pids = None,
    audit: flags.Audit = None,
    quiet: flags.Quiet = False,
) -> None:
    """Run one command in a fresh sandbox, which is removed afterwards.

    Exits with the command's code: 124 on time-out, 137 on out-of-memory, 125 if keyless itself failed.
    """
    plan = flags.plan_from(context.params)
    import trio

    from keyless.cli.foreground import run_in_foreground

    raise typer.Exit(trio.run(run_in_foreground, plan, quiet))
