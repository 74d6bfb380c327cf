"""`keyless policy`. None of these commands reads a secret or runs anything."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from keyless.advice.allowing import add_rule
from keyless.advice.judging import judged
from keyless.advice.learn import Learner
from keyless.advice.replay import changed_verdicts
from keyless.advice.template import template
from keyless.cli import flags
from keyless.cli.console import NO, Command, group
from keyless.cli.log import Run
from keyless.cli.reading import acting_on
from keyless.host.text import counted, printable, say
from keyless.library.options import make_plan
from keyless.spec.errors import UsageError
from keyless.workspaces import acceptance
from keyless_gateway import Reader
from keyless_policies import editing
from keyless_policies.apis import with_controls
from keyless_policies.decide import Request, may_match
from keyless_policies.model import Policy
from keyless_policies.schema import PolicyDocument
from keyless_policies.warnings import find_warnings

app = group("Write, check and question policy files.")

_MOST_REMEMBERED = 100_000
File = Annotated[Path, typer.Argument(metavar="FILE", help="The policy file.")]


@app.command(cls=Command)
def init(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A new file. Default: stdout.")
    ] = None,
    use: Annotated[list[str] | None, typer.Option(metavar="PRESET", help="Start from this preset.")] = None,
) -> None:
    """Write a commented policy to start from."""
    text = template(use or [])
    if file is None:
        return print(text, end="")
    try:
        with file.open("x") as new:
            new.write(text)
    except OSError as error:
        raise UsageError(f"cannot create {file}: {error.strerror}") from None
    say(f"wrote {file}")


@app.command(cls=Command)
def schema() -> None:
    """Print the JSON Schema of a policy file, for editors."""
    print(
        json.dumps(
            {"$schema": "https://json-schema.org/draft/2020-12/schema", **PolicyDocument.model_json_schema()},
            indent=1,
        )
    )


@app.command(cls=Command)
def check(
    file: File,
    against: Annotated[
        str | None, typer.Option(metavar="RUN", help="List each verdict of this run that would change.")
    ] = None,
) -> None:
    """Validate a policy, show what it comes to, and warn of rules that look mistaken."""
    policy = _load(file)
    counts = [counted(len(policy.allow), "allow rule"), counted(len(policy.deny), "deny rule")]
    counts.append(counted(len(policy.secrets), "secret"))
    print(printable(f"{file} is valid: mode {policy.mode}, {', '.join(counts)}"))
    rules = [(kind, rule) for kind in ("deny", "ask", "allow") for rule in getattr(policy, kind)]
    rules += [(f"{name} to", rule) for name, secret in policy.secrets.items() for rule in secret.to]
    for label, rule in () if against else rules:
        print(printable(f"  {label} {rule.describe()}  ({rule.origin})"))
    for name, secret in () if against else policy.secrets.items():
        for key in (key for key in ("models", "budget") if secret.as_written.get(key)):
            print(printable(f"  {name} {key} {editing.inline(secret.as_written[key])}"))
    for registry in () if against else policy.registries:
        print(
            printable(f"  allow the registries of {registry.client}, found at the start  ({registry.origin})")
        )
    for warning in find_warnings(policy):
        print(printable(f"warning: {warning}"))
    if against:
        with acting_on(against) as log:
            refuses_more = _replay(policy, log)
        raise typer.Exit(NO if refuses_more else 0)


def _replay(policy: Policy, log: Reader) -> bool:
    shown: set[int] = set()
    changes = {"allow": 0, "deny": 0, "ask": 0}
    for row, decision in changed_verdicts(policy, log.whole_rows()):
        changes[decision.verdict] += 1
        request = f"{row['method'] or row['kind']} {row['host']}:{row['port']}{(row['path'] or '').partition('?')[0]}"
        line = f"  {row['verdict']} -> {decision.verdict}  {request} ({decision.rule or decision.reason})"
        if hash(line) not in shown:
            print(printable(line))
            shown |= {hash(line)} if len(shown) < _MOST_REMEMBERED else set()
    print(
        f"{counted(changes['allow'], 'request')} would now be allowed, and {changes['deny']} refused"
        + f". {changes['ask']} would be asked about" * bool(changes["ask"])
    )
    return bool(changes["deny"])


@app.command(cls=Command)
def test(file: File) -> None:
    """Run the policy's `tests`. Exits with 1 if any fails."""
    policy, failed = _load(file), 0
    if not policy.tests:
        raise UsageError(
            f'{file} has no tests. Add one: tests: [{{request: "GET https://example.com/", expect: deny}}]'
        )
    for each in policy.tests:
        decision = judged(policy, Request.from_url(*each.request.split()), each.phase, **each.action)
        if decision.verdict != each.verdict:
            problem = f"expected {each.verdict}, got {decision.verdict} ({decision.rule or decision.reason})"
        elif each.secrets not in (None, decision.secrets):
            problem = f"it may carry {', '.join(sorted(decision.secrets)) or 'no secret'}"
        else:
            continue
        failed += 1
        print(printable(f"FAILED {each.origin}: {each.request}: {problem}"))
    print(f"{len(policy.tests) - failed} passed, {failed} failed")
    raise typer.Exit(NO if failed else 0)


@app.command(cls=Command)
def explain(
    file: File,
    method: Annotated[str, typer.Argument(metavar="METHOD", help="Such as GET.")],
    url: Annotated[str, typer.Argument(metavar="URL")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    push: Annotated[
        list[str] | None, typer.Option(metavar="BRANCH", help="It pushes this. :NAME deletes.")
    ] = None,
    tool: Annotated[list[str] | None, typer.Option(metavar="NAME", help="It calls this MCP tool.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="It asks for this model.")] = None,
    fetch: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="It has a provider fetch this.")
    ] = None,
) -> None:
    """Say what a policy does with one request. Exits with 0 if it is allowed, and 1 if it is refused or asked about."""
    request, policy = Request.from_url(method, url), _load(file)
    decision = judged(
        policy,
        request,
        push=flags.split(push),
        tool=" ".join(flags.split(tool)),
        model=model,
        fetch=fetch or (),
    )
    secrets = sorted(decision.secrets)
    if as_json:
        fields = {name: getattr(decision, name) for name in ("verdict", "reason", "rule", "message")}
        print(json.dumps({**fields, "secrets": secrets}))
    else:
        why = ", ".join(filter(None, (decision.reason, decision.rule)))
        print(printable(f"{decision.verdict}: {request} ({why})"))
        print(printable(decision.message or f"Secrets that it may carry: {', '.join(secrets) or 'none'}."))
    if decision.unread:
        say(
            f"a rule also looks at its body ({', '.join(sorted(decision.unread))}), which is not counted here"
        )
    rules = [rule for rule in (*policy.deny, *policy.ask, *policy.allow) if may_match(rule, request)]
    for key, option, given in (("push", "--push", push), ("tools", "--tool", tool)):
        if not given and any(key in dict(rule.conditions) for rule in rules):
            say(f"a rule has `{key}`: to try that, pass {option}")
    if any(policy.secrets[name].signs for name in secrets):
        say("once signed, it is refused if it is a call that issues credentials. That is not counted here")
    if policy.registries and not decision.allowed:
        say("package registries are found when a sandbox starts, and are not counted here")
    raise typer.Exit(0 if decision.allowed else NO)


@app.command(cls=Command)
def learn(
    run: Run = None, paths: Annotated[bool, typer.Option("--paths", help="Narrow by path too.")] = False
) -> None:
    """Print the narrowest policy that allows a recorded run."""
    with acting_on(run) as log:
        print(Learner(log, paths).policy(), end="")


@app.command(cls=Command)
@flags.with_options(table=flags.RULE_OPTIONS)
def allow(file: File, host: Annotated[str, typer.Argument(metavar="HOST")], **options: Any) -> None:
    """Add a rule, keeping comments and layout. Running sandboxes follow at once."""
    for line in add_rule(file, flags.rule_from(host, options)):
        say(line)


@app.command(cls=Command)
@flags.with_options(["use", "agent"])
def accept(
    file: File, yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask.")] = False, **options: Any
) -> None:
    """Show how a policy that a sandbox could write to has changed, and let it be used again."""
    plan = flags.plan_from({**options, "policy": file})
    if not (changes := acceptance.changes(plan.policy, plan.settings)):
        return print(printable(f"{file} has no change to accept"))
    for line in (line for change in changes for line in change.difference()):
        typer.secho(printable(line), fg={"+": "green", "-": "red"}.get(line[:1]))
    if not yes and sys.stdin.isatty() and not typer.confirm("Accept?"):
        raise typer.Exit(NO)
    for change in changes:
        acceptance.accept(plan.settings, change.path, change.current)
    print("accepted")


def _load(file: Path) -> Policy:
    """With the rules of the agent that it names."""
    plan = make_plan(file, {})
    return with_controls(plan.policy, plan.settings)
