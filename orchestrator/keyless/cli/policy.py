"""`keyless policy`. None of these commands reads a secret or runs anything."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from keyless.cli import flags
from keyless.cli.console import NO, Command, group
from keyless.text import counted, printable
from keyless.workspaces import acceptance
from keyless_policies.decide import Judge, Request
from keyless_policies.load import load_policy

app = group("Check and question policy files.")

File = Annotated[Path, typer.Argument(metavar="FILE", help="The policy file.")]


@app.command(cls=Command)
def check(file: File) -> None:
    """Validate a policy, and show what it comes to."""
    policy = load_policy(file)
    counts = [counted(len(policy.allow), "allow rule"), counted(len(policy.deny), "deny rule")]
    counts.append(counted(len(policy.secrets), "secret"))
    print(printable(f"{file} is valid: mode {policy.mode}, {', '.join(counts)}"))
    rules = [("deny", rule) for rule in policy.deny] + [("allow", rule) for rule in policy.allow]
    rules += [(f"{name} to", rule) for name, secret in policy.secrets.items() for rule in secret.to]
    for label, rule in rules:
        print(printable(f"  {label} {rule.describe()}  ({rule.origin})"))


@app.command(cls=Command)
def explain(
    file: File,
    method: Annotated[str, typer.Argument(metavar="METHOD", help="Such as GET.")],
    url: Annotated[str, typer.Argument(metavar="URL")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say what a policy does with one request. Exits with 0 if it is allowed, and 1 if not."""
    request = Request.from_url(method, url)
    decision = Judge(load_policy(file)).decide(request)
    secrets = sorted(decision.secrets)
    if as_json:
        fields = {name: getattr(decision, name) for name in ("verdict", "reason", "rule", "message")}
        print(json.dumps({**fields, "secrets": secrets}))
    else:
        print(
            printable(
                f"{decision.verdict}: {request} ({', '.join(filter(None, (decision.reason, decision.rule)))})"
            )
        )
        print(printable(decision.message or f"Secrets that it may carry: {', '.join(secrets) or 'none'}."))
    raise typer.Exit(0 if decision.allowed else NO)


@app.command(cls=Command)
@flags.with_options(["use", "agent"])
def accept(
    file: File, yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask.")] = False, **options: Any
) -> None:
    """Show how a policy that a sandbox could write to has changed, and let it be used again."""
    plan = flags.plan_from({**options, "policy": file})
    settings = plan.settings
    if not (changes := acceptance.changes(plan.policy, settings)):
        print(printable(f"{file} has no change to accept"))
        return
    for line in (line for change in changes for line in change.difference()):
        typer.secho(printable(line), fg={"+": "green", "-": "red"}.get(line[:1]))
    if not yes and sys.stdin.isatty() and not typer.confirm("Accept?"):
        raise typer.Exit(NO)
    for change in changes:
        acceptance.accept(settings, change.path, change.current)
    print("accepted")
