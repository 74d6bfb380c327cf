"""`keyless asks`, `answer` and `allow`."""

import getpass
import json
import shlex
import sys
from functools import partial
from typing import Annotated, Any

import typer

from keyless.cli import flags
from keyless.cli.console import JsonFlag, run_async
from keyless.host.text import counted, printable, say
from keyless.library.named import running
from keyless.spec.ask import Ask
from keyless.spec.errors import UsageError
from keyless.spec.settings import configure
from keyless_policies import transfer
from keyless_policies.coverage import caveats
from keyless_policies.editing import inline
from keyless_policies.load import parse_rule

_CHOICES = {
    **dict.fromkeys(("allow", "y", "yes"), (True, False)),
    **dict.fromkeys(("deny", "n", "no"), (False, False)),
    "always": (True, True),
    "never": (False, True),
}


def asks(as_json: JsonFlag = False) -> None:
    """List the requests that wait for an answer. On a terminal, answer each."""
    waiting = run_async(running.waiting_asks, configure().settings)
    if not (waiting or as_json):
        say("no request is waiting")
    for each in waiting:
        if as_json:
            print(json.dumps(each))
            continue
        state = f"{counted(each['requests'], 'request')}, {each['seconds_left']} s left"
        print(printable(f"{each['id']}  {each['sandbox'] or each['run']} ({state}): {Ask.of(each)}"))
        if sys.stdin.isatty() and sys.stdout.isatty():
            reply, question = "", f"Allow? y, n, or always or never for {each['always']}"
            while reply not in (*_CHOICES, "skip"):
                reply = typer.prompt(question, default="skip").strip().lower()
            if choice := _CHOICES.get(reply):
                try:
                    _answer(each["id"], *choice)
                except UsageError as error:
                    say(str(error))


def answer(
    ask: Annotated[str, typer.Argument(metavar="ID")],
    verdict: Annotated[str, typer.Argument(metavar="allow|deny")],
    always: Annotated[
        bool, typer.Option("--always", help="Also for its like, until the sandbox stops.")
    ] = False,
) -> None:
    """Answer a request that waits."""
    if not (choice := _CHOICES.get(verdict.strip().lower())):
        raise UsageError("the answer is allow or deny")
    _answer(ask.strip().lower(), choice[0], always or choice[1])


@flags.with_options(table=flags.RULE_OPTIONS)
def allow(
    host: Annotated[str, typer.Argument(metavar="HOST")],
    place: Annotated[
        str | None, typer.Option("--in", metavar="NAME|RUN", help="Default: the only one that is running.")
    ] = None,
    **options: Any,
) -> None:
    """Add a rule to a running sandbox, until it stops."""
    rule = parse_rule(data := flags.rule_from(host, options))

    async def add() -> None:
        settings = configure().settings
        found = (
            await running.all_running(settings)
            if place is None
            else [await running.find_run(settings, place)]
        )
        if len(found) > 1:
            raise UsageError(
                f"{len(found)} sandboxes are running: name one with --in. `keyless ps` lists them"
            )
        if not (found and found[0]):
            raise UsageError(f"no sandbox {f'{place} ' * bool(place)}is running: `keyless ps` lists them")
        sandbox, about = found[0]
        await sandbox.allow([(None, data)])
        policy = transfer.from_data(about["policy"])
        keeping = (
            f"`keyless policy allow {shlex.quote(str(policy.path))}`"
            if policy.path
            else "--allow, or a policy,"
        )
        say(f"{about['name'] or about['run']} allows {inline(data)} until it stops. {keeping} keeps a rule")
        for line in caveats(policy, rule):
            say(line)

    run_async(add)


def _answer(ask: str, allows: bool, always: bool) -> None:
    by = f"{getpass.getuser()} (command line)"
    run_async(partial(running.answer, configure().settings, ask, allows=allows, always=always, by=by))
