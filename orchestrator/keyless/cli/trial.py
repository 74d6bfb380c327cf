"""`keyless trial`."""

import json
import os
import signal
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from keyless.cli import flags
from keyless.cli.console import BAD_INPUT, ENGINE_FAILED, NO, Command, JsonFlag, group, run_async
from keyless.cli.table import print_columns
from keyless.host import runs
from keyless.host.files import allow_many_descriptors, try_lock
from keyless.host.text import counted, dollars, printable, say
from keyless.spec.errors import UsageError

if TYPE_CHECKING:
    from keyless.trials.batch import Batch
    from keyless.trials.results import Result

_SET_BY_THE_TASK = {
    "image",
    "from",
    "dockerfile",
    "install",
    "copy",
    "copy_out",
    "mount",
    "hide",
    "own",
    "reveal",
    "setup",
    "root",
    "cap",
    "idle_timeout",
    "publish",
    "service",
    "services",
    "compose",
}
_FIDELITY = (
    "as in Harbor, trials have a writable root, the image's own user, Docker's default capabilities and 4096 "
    "processes. Keys and the network are guarded as always. --hardened gives the usual lock-down"
)


class _RunByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args[:1] == ["report"] else ["run", *args])


app = group("Run evaluation tasks in Harbor's format, and report on their results.", _RunByDefault)


@app.command(cls=Command)
@flags.with_options(
    [
        *("model", "agent_arg", "auth", "base_url", "budget", "capture"),
        "policy",
        "use",
        "allow",
        "secret",
        "env",
        "memory",
        "cpus",
        "pids",
        "disk",
        "backend",
        "wire",
        "runtime",
        "quiet",
    ]
)
def run(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Tasks, or folders of them.")],
    agent: Annotated[str, typer.Option(metavar="NAME", help="oracle, nop, or a coding agent.")] = "oracle",
    attempts: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="Trials for each task.")] = 1,
    jobs: Annotated[int, typer.Option(metavar="N", min=1, help="Trials at a time.")] = 4,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An earlier run's resumes it. Default: a new one.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="End a whole trial after this long.")
    ] = None,
    timeout_multiplier: Annotated[
        float, typer.Option(metavar="X", min=0.001, max=1000, help="Scale each of a task's time-outs.")
    ] = 1,
    retries: Annotated[
        int, typer.Option(metavar="N", min=0, max=100, help="Further tries after an error of infrastructure.")
    ] = 0,
    task: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only the tasks with such a name.")
    ] = None,
    exclude_task: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Not the tasks with such a name.")
    ] = None,
    hardened: Annotated[
        bool, typer.Option("--hardened", help="No root, no capabilities, no process left running.")
    ] = False,
    default_network: Annotated[
        str, typer.Option(metavar="MODE", help="For tasks that name none: or public.")
    ] = "no-network",
    pass_env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Let tasks read this variable of yours.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print images, hosts and secrets, and run nothing.")
    ] = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Run evaluation tasks in Harbor's format. Exits with 0 if all pass, 1 if not, and 2 or 3 after errors.

    `keyless trial report DIR...` compares results.
    """
    from keyless.host.progress import Progress
    from keyless.trials.batch import Batch
    from keyless.trials.task import chosen, find_tasks
    from keyless.trials.trial import Rules

    is_built_in = agent.lower() in ("oracle", "nop")
    plan = flags.plan_from({**options, "timeout": timeout, "agent": None if is_built_in else agent})
    for name in sorted(
        plan.configuration.origins.keys() & (_SET_BY_THE_TASK | ({"agent"} if is_built_in else set()))
    ):
        raise UsageError(f"{plan.configuration.origins[name]}: `{name}` does not apply to trials: remove it")
    if default_network not in ("no-network", "public"):
        raise UsageError("--default-network is no-network or public")
    for name in set(pass_env or ()) - os.environ.keys():
        raise UsageError(f"--pass-env: {name} is not set")
    variables = {**{name: os.environ[name] for name in pass_env or ()}, **plan.settings.env}
    output = (out or Path("keyless-trials", runs.new_run_id())).resolve()
    name = plan.agent.name if plan.agent else agent.lower()
    rules = Rules(
        plan, name, hardened, default_network, variables, plan.settings.timeout, output, timeout_multiplier
    )
    batch = Batch(
        rules,
        chosen(find_tasks(paths), task or (), exclude_task or ()),
        attempts,
        Progress(quiet=bool(options["quiet"])),
        retries,
    )
    run_async(batch.load)
    if dry_run:
        return _print_plan(batch, as_json)
    batch.output.claim()
    with try_lock(batch.output.lock) as held:
        if not held:
            raise UsageError(f"another run is writing to {output}: wait for it, or give --out another folder")
        say(f"{counted(len(batch.tasks) * attempts, 'trial')} with {name}, into {output}")
        if not hardened and plan.settings.backend != "unsafe-local":
            say(_FIDELITY)
        code = run_async(_run, batch, jobs, as_json)
    errors = {result.cause for result in batch.results if result.status == "error"}
    passed = all(result.status == "pass" for result in batch.results)
    raise typer.Exit(
        code or (ENGINE_FAILED if errors - {"task"} else BAD_INPUT if errors else 0 if passed else NO)
    )


@app.command(cls=Command)
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...")], as_json: JsonFlag = False
) -> None:
    """Show pass@k, tokens and cost side by side. Later folders are compared with the first."""
    from keyless.trials.report import reports
    from keyless.trials.results import STATUSES

    def spread(share: dict[str, float], sign: str = "") -> str:
        return f"{share['mean']:{sign}.1%} ({share['low']:{sign}.0%} to {share['high']:{sign}.0%})"

    found, lines = reports(folders), defaultdict[str, dict[str, object]](dict)
    for each in found:
        gap, cost = each["difference"], each["cost_usd"]
        shown = {
            **{key: each[key] for key in ("agent", "model", "tasks", *STATUSES)},
            "tasks with only errors": each["unscored_tasks"],
            **{f"pass@{k}": spread(share) for k, share in each["pass_at"].items()},
            **(
                {"pass@1 to the first": f"{spread(gap, '+')} on {counted(gap['tasks'], 'task')}"}
                if gap
                else {}
            ),
            **{f"{way} tokens": f"{count:,}" for way, count in each["tokens"].items()},
            "cost": "no known price" if cost is None else dollars(cost),
        }
        for key, value in shown.items():
            lines[key][each["folder"]] = value
    if as_json:
        return print(*map(json.dumps, found), sep="\n")
    names = ["folder", *(each["folder"] for each in found)]
    print_columns(
        names, [{**dict.fromkeys(names), **line, "folder": key} for key, line in lines.items()], str
    )
    say("in brackets: 95% intervals, with tasks as the sample. Errors are left out")


async def _run(batch: "Batch", jobs: int, as_json: bool) -> int:
    import trio

    from keyless_gateway import ungrouped

    code, planned = 0, len(batch.tasks) * batch.attempts

    def report(result: "Result") -> None:
        lines = [
            f"[{len(batch.results)}/{planned}] {result.line()}",
            *(f"    {printable(note)}" for note in result.notes),
        ]
        with batch.progress.paused():
            print(json.dumps(result.model_dump()) if as_json else "\n".join(lines), flush=True)

    async def stop_on_signal() -> None:
        nonlocal code
        code = 128 + await anext(signals)
        nursery.cancel_scope.cancel()

    allow_many_descriptors()
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals, ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signal)
            await batch.run(jobs, report)
            nursery.cancel_scope.cancel()
    say(batch.output.summarise(batch.results, planned))
    if code:
        say(f"to go on from here, run the same with --out {batch.output.folder}")
    return code


def _print_plan(batch: "Batch", as_json: bool) -> None:
    plans: list[dict[str, Any]] = list(batch.describe())
    for plan in plans:
        lines = [f"{plan['task']}: {plan.get('error') or plan['image']}"]
        lines += [f"  services: {', '.join(plan['services'])}"] if plan.get("services") else []
        lines += [f"  {note}" for note in plan.get("notes", ())]
        lines += ["  the verifier has a container of its own"] * plan.get("has_separate_verifier", False)
        for phase in plan.get("phases", ()):
            hosts, secrets = (", ".join(phase[key]) or "none" for key in ("hosts", "secrets"))
            title = " ".join(filter(None, (phase["step"], phase["phase"])))
            lines.append(f"  {title}: {phase['network']}; hosts: {hosts}; secrets: {secrets}")
        print(json.dumps(plan) if as_json else "\n".join(map(printable, lines)))
    if any("error" in plan for plan in plans):
        raise typer.Exit(BAD_INPUT)
