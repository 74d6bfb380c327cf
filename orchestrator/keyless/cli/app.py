"""The command tree."""

from importlib.metadata import version
from typing import Annotated

import typer

from keyless.cli import demo, doctor, gateway, image, log, named, policy, run, trial
from keyless.cli.console import Command, ExecCommand, RunCommand, group

app = group(
    "Run AI agents and other untrusted code in containers that never hold a real key.", completion=True
)
app.command(cls=RunCommand)(run.run)
app.command(cls=Command)(named.up)
app.command("exec", cls=ExecCommand)(named.exec_)
for command in (named.cp, named.ps, named.stop, named.rm, named.gc):
    app.command(cls=Command)(command)
app.command(cls=Command)(trial.trial)
app.command(cls=Command)(log.ui)
app.command(cls=Command)(gateway.gateway)
app.command(cls=Command)(doctor.doctor)
app.command(cls=Command)(demo.demo)
app.add_typer(log.app, name="log")
app.add_typer(policy.app, name="policy")
app.add_typer(image.app, name="image")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"keyless {version('keyless')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
