"""The command tree."""

from importlib import import_module
from typing import Annotated

import typer

from keyless.cli.console import Command, ExecCommand, RunCommand, group
from keyless.version import VERSION

# Each with its module, in which it is a function of that name, or else a group called `app`.
_COMMANDS = {
    "run": "run",
    **dict.fromkeys(("up", "exec", "cp", "port", "ps", "stop", "rm", "gc"), "named"),
    **dict.fromkeys(("asks", "answer", "allow"), "steering"),
    **{name: name for name in ("diff", "trial", "gateway", "doctor", "demo")},
    "ui": "log",
    **{name: name for name in ("log", "policy", "image")},
}


def make_app(first_word: str) -> typer.Typer:
    """Only the command that is asked for is imported, as all of them take a good part of a second."""
    app = group(
        "Run AI agents and other untrusted code in containers that never hold a real key.", completion=True
    )
    app.callback()(_options)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module = import_module(f"keyless.cli.{_COMMANDS[name]}")
        if function := getattr(module, "exec_" if name == "exec" else name, None):
            app.command(name, cls={"run": RunCommand, "exec": ExecCommand}.get(name, Command))(function)
        else:
            app.add_typer(module.app, name=name)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"keyless {VERSION}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
