"""The messages and exit codes that go with failures."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from keyless.host.text import say
from keyless.spec.errors import EngineError, SandboxLost
from keyless_policies.errors import KeylessError

NO, BAD_INPUT, ENGINE_FAILED, KEYLESS_FAILED = 1, 2, 3, 125


JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]


def run_async[T, *Arguments](work: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
    import trio

    return trio.run(work, *arguments)


class Command(TyperCommand):
    """Shows a failure as a message and an exit code, never as a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeylessError as error:
            say(str(error))
            raise typer.Exit(self.code_for(error)) from None

    def code_for(self, error: KeylessError) -> int:
        return ENGINE_FAILED if isinstance(error, EngineError | SandboxLost) else BAD_INPUT


class ExecCommand(Command):
    """Exits with its child's code, so that every failure of its own, bad usage too, is 125."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().make_context(*args, **kwargs)
        except Exception as error:
            if getattr(error, "exit_code", None) == BAD_INPUT:
                error.exit_code = KEYLESS_FAILED  # type: ignore[attr-defined]
            raise

    def code_for(self, error: KeylessError) -> int:
        return KEYLESS_FAILED


class RunCommand(ExecCommand):
    allow_interspersed_args = False


def group(help_text: str, kind: type[TyperGroup] | None = None, *, completion: bool = False) -> typer.Typer:
    # Typer's tracebacks can show local variables, and those may hold real values.
    return typer.Typer(
        cls=kind,
        help=help_text,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        add_completion=completion,
    )
