"""`keyless run`."""

import atexit
import os
import sys
from dataclasses import replace
from typing import Annotated, Any

import typer

from keyless.cli import flags
from keyless.spec.errors import UsageError

_PROMPT_CHARACTERS = 100_000  # Linux limits one argument to 128 KiB

Words = Annotated[
    list[str] | None, typer.Argument(metavar="[-- CMD...]", help="Default: the agent, or a shell.")
]
Prompt = Annotated[
    str | None, typer.Option("--prompt", metavar="TEXT", help="Give the agent this one prompt.")
]


@flags.with_options()
def run(command: Words = None, prompt: Prompt = None, **options: Any) -> None:
    """Run one command in a fresh sandbox, which is removed afterwards.

    Exits with the command's code: 124 on time-out, 137 on out-of-memory, 125 if keyless itself failed.
    """
    plan = flags.plan_from(options)
    settings, prompt = plan.settings, prompt_for(prompt, command, has_agent=bool(plan.agent))
    words = command or ()
    if plan.agent and not command:
        words = plan.agent.command(
            prompt, settings.model, settings.agent_arg, "last" if settings.resume else None
        )
    import trio

    from keyless.cli.foreground import run_in_foreground

    code = trio.run(
        run_in_foreground, replace(plan, command=words), command or (), prompt, bool(options["quiet"])
    )
    # A short command can end before the gateway's protocols have been imported, and need not wait for that.
    atexit._run_exitfuncs()
    os._exit(code)


def prompt_for(prompt: str | None, command: list[str] | None, *, has_agent: bool) -> str | None:
    """With no terminal, an agent's comes on stdin."""
    if prompt is not None and (command or not has_agent):
        raise UsageError("--prompt goes with --agent, and in place of a command")
    if has_agent and not command:
        if prompt is None and not sys.stdin.isatty():
            prompt = sys.stdin.read(_PROMPT_CHARACTERS + 1)
        if prompt is not None and not 0 < len(prompt.strip().encode(errors="replace")) <= _PROMPT_CHARACTERS:
            raise UsageError(
                "the agent needs a terminal, or a prompt of up to 100 kB by --prompt or on stdin"
            )
    return prompt
