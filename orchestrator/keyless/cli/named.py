"""`keyless up`, `exec`, `port`, `cp`, `ps`, `stop`, `rm` and `gc`."""

import json
import os
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyless import backends
from keyless.cli import flags
from keyless.cli.console import NO, JsonFlag, run_async
from keyless.cli.run import Prompt, Words, prompt_for
from keyless.cli.table import print_columns
from keyless.host.files import try_lock
from keyless.host.text import counted, printable, say
from keyless.library.named.records import Place
from keyless.spec.errors import SandboxLost, UsageError, WorkspaceError
from keyless.spec.settings import Settings, as_data, configure
from keyless_policies.model import Setting

if TYPE_CHECKING:
    from keyless.host.progress import Progress
    from keyless.library.named.remote import RemoteSandbox


def _complete_name(start: str) -> list[str]:
    records = filter(None, (place.read() for place in Place.all(configure().settings)))
    return [record.name for record in records if record.name.startswith(start)]


Name = Annotated[str, typer.Argument(metavar="NAME", autocompletion=_complete_name)]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", autocompletion=_complete_name)]


@flags.with_options()
def up(
    name: Name,
    reset: Annotated[bool, typer.Option("--reset", help="Forget the options of its last start.")] = False,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="Forget this one, such as publish.")
    ] = None,
    **options: Any,
) -> None:
    """Start a sandbox that stays. It keeps its /workspace, its home folder and its options."""
    from keyless.library.named import detached, remembering
    from keyless.library.named.remote import RemoteSandbox
    from keyless.library.options import normalised

    place, policy, quiet = Place.of(configure().settings, name), options.pop("policy"), bool(options["quiet"])
    given, record, lacking = normalised(policy, options, "--{}"), place.read(), list[str]()
    dropped = [each.strip("-").replace("-", "_") for each in forget or ()]
    if not (record and not (given or reset or dropped) and run_async(RemoteSandbox(place.socket).about)):
        if record and not reset:
            recalled, lacking = remembering.recalled(record, given, dropped)
            if not quiet and (kept := {key: value for key, value in recalled.items() if key not in given}):
                say(printable(f"as before: {remembering.shown(kept)}"))
            for option, _, variable in (each.partition(" ") for each in lacking):
                what = f"--env {variable}" if variable else f"a --{option.replace('_', '-')}"
                say(printable(f"{what} was not remembered, as it may hold a secret: give it again"))
            policy, options = policy or recalled.get("policy"), {**recalled, "audit": options["audit"]}
        plan = flags.plan_from({**options, "policy": policy})
        detached.start(replace(plan, name=name, lacking=lacking), quiet=quiet)
    if not quiet:
        say(f"{name} is {'' if record else 'new, and '}up. Next: keyless exec {shlex.quote(name)}")


@flags.with_options(["env", "timeout", "model", "resume", "agent_arg"])
def exec_(
    name: Name,
    command: Words = None,
    prompt: Prompt = None,
    cwd: Annotated[
        str | None, typer.Option("-w", "--cwd", metavar="DIR", help="Default: /workspace.")
    ] = None,
    user: Annotated[
        str | None, typer.Option("-u", "--user", metavar="USER", help="Default: its own.")
    ] = None,
    service: Annotated[
        str | None, typer.Option("--service", metavar="NAME", help="Run it in this service.")
    ] = None,
    **options: Any,
) -> None:
    """Run a command in a running sandbox, or else its agent or a shell. Exit codes are those of `run`."""
    from keyless.cli.foreground import SHELL, agent_or_shell, exec_in_foreground
    from keyless.spec.command import Command

    given = as_data(
        {key: Setting(value, f"--{key}") for key, value in options.items() if value not in (None, [])}
    )
    wanted = Command((), user, cwd, given.pop("env", {}), given.pop("timeout", None), service=service)

    async def run() -> int:
        sandbox, about = await _running(name)
        if about["settings"]["backend"] == backends.LOCAL:
            say(f"WARNING: {name} is not a sandbox, so this runs on your machine")
        has_agent = bool(about["settings"]["agent"]) and not service
        if given and (command or not has_agent):
            raise UsageError(
                "--model, --resume and --agent-arg are for the sandbox's agent, and in place of a command"
            )
        text = prompt_for(prompt, command, has_agent=has_agent)
        argv = command or (await agent_or_shell(sandbox, text, given) if has_agent else SHELL)
        code = await exec_in_foreground(sandbox, replace(wanted, argv=argv))
        await sandbox.catch_up()
        _pass_on_messages(_place(name))
        return code

    raise typer.Exit(run_async(run))


def port(
    name: Name, wanted: Annotated[str | None, typer.Argument(metavar="[[HOST_PORT:]PORT]")] = None
) -> None:
    """Open a running sandbox's port on the host's loopback until it stops, or list those that are."""
    from keyless.library.options import published

    async def publish() -> None:
        sandbox, about = await _running(name)
        if wanted is None:
            print(
                "".join(f"{each} http://localhost:{host}\n" for host, each in about["ports"].items()), end=""
            )
        else:
            asked = published(wanted, "the port")
            print(f"http://localhost:{await sandbox.publish(asked.port, asked.host_port)}")

    run_async(publish)


def cp(
    source: Annotated[str, typer.Argument(metavar="SRC")],
    destination: Annotated[str, typer.Argument(metavar="DST")],
) -> None:
    """Copy files in or out, as `cp -r` would. One side is NAME:PATH."""
    from keyless.library.operations import Operations

    (from_name, from_path), (to_name, to_path) = _side(source), _side(destination)
    if (from_name is None) == (to_name is None):
        raise UsageError("exactly one side is NAME:PATH. Write a host path that has a colon as ./PATH")

    async def copy() -> None:
        if from_name is None:
            return await Operations((await _running(to_name or ""))[0]).copy_in(from_path, to_path)
        for note in await Operations((await _running(from_name))[0]).copy_out(from_path, to_path):
            say(note)

    run_async(copy)
    _pass_on_messages(_place(from_name or to_name or ""))


def ps(as_json: JsonFlag = False) -> None:
    """List named sandboxes, running or stopped, and the runs that have no name."""
    from keyless.library.named import running
    from keyless.library.named.remote import RemoteSandbox

    def row(name: str, about: dict[str, Any], volume: str | None) -> dict[str, Any]:
        facts = {key: about.get(key) for key in ("run", "started", "owner", "command", "ports", "services")}
        state, policy = ("running", about["policy"]["path"]) if about else ("stopped", None)
        return {
            "name": name,
            "named": volume is not None,
            "state": state,
            **facts,
            "policy": policy,
            "volume": volume,
        }

    async def find() -> list[dict[str, Any]]:
        named = [
            row(record.name, await RemoteSandbox(place.socket).about() or {}, record.volume)
            for place in Place.all(settings)
            if (record := place.read()) and not (record.unnamed and _is_in_use(place))
        ]
        return named + [
            row(about["run"], about, None)
            for _, about in await running.all_running(settings)
            if about["name"] is None
        ]

    settings = configure().settings
    rows = run_async(find)
    if as_json:
        print("".join(f"{json.dumps(each)}\n" for each in rows), end="")
        return
    for each in rows:
        each["ports"] = " ".join(f"{host}:{inside}" for host, inside in (each["ports"] or {}).items())
        if ended := [
            name for name, service in (each["services"] or {}).items() if service["exit_code"] is not None
        ]:
            each["state"] += f", but not {', '.join(ended)}"
        each["command"] = shlex.join(each["command"] or ())[:40]
    print_columns(["name", "state", "run", "policy", "ports", "command"], rows)


def stop(names: Names) -> None:
    """Stop sandboxes. Named ones keep their workspaces."""
    from keyless.library.named import owner

    _end_each(names, owner.release)


def rm(
    names: Names,
    force: Annotated[bool, typer.Option("-f", "--force", help="Do not copy its work out first.")] = False,
) -> None:
    """Stop named sandboxes, and delete their workspaces. One whose --copy-out fails is kept."""
    from keyless.library.named import owner

    _end_each(names, partial(owner.destroy, force=force))


def _end_each(names: list[str], end: Callable[[Place, Settings, "Progress"], Awaitable[None]]) -> None:
    from keyless.cli import report
    from keyless.host.progress import Progress
    from keyless.library.named.remote import RemoteSandbox

    failed = False
    runs = {name: run_async(_running, name)[0] for name in names if not _place(name).read()}
    for sandbox in runs.values():
        run_async(sandbox.stop)
    for place in [_place(name) for name in dict.fromkeys(names) if name not in runs]:
        _pass_on_messages(place)
        about = run_async(RemoteSandbox(place.socket).about)
        try:
            run_async(end, place, configure().settings, Progress())
        except WorkspaceError as error:
            say(str(error))
            failed = True
        _pass_on_messages(place)
        if about:
            report.tell_changes(configure().settings, about["run"], quiet=False)
    raise typer.Exit(NO if failed else 0)


def gc(backend: flags.Backend = None) -> None:
    """Remove our containers whose owner has died. Workspaces are kept."""

    async def collect() -> list[str]:
        async with backends.connect(flags.settings_with(backend)) as connected:
            return await connected.remove_orphans()

    removed = run_async(collect)
    print(printable(" ".join([f"removed {counted(len(removed), 'container')}", *removed])))


def _is_in_use(place: Place) -> bool:
    with try_lock(place.lock) as held:
        return not held


def _place(name: str) -> Place:
    return Place.of(configure().settings, name)


async def _running(name: str) -> tuple["RemoteSandbox", dict[str, Any]]:
    """By its name or its run's id, with what it says of itself."""
    from keyless.library.named import running
    from keyless.library.named.remote import RemoteSandbox

    if not (place := _place(name)).read():
        if found := await running.find_run(configure().settings, name):
            return found
        raise UsageError(f"there is no sandbox named {name}: `keyless ps` lists them")
    about = await (remote := RemoteSandbox(place.socket)).about()
    _pass_on_messages(place)
    if not about:
        raise SandboxLost(f"{name} is not running: start it with `keyless up {shlex.quote(name)}`")
    return remote, about


def _pass_on_messages(place: Place) -> None:
    with suppress(FileNotFoundError):
        for line in place.messages.read_text(errors="replace").splitlines():
            say(line.removeprefix("keyless: "))
        os.truncate(place.messages, 0)  # its owner may have it open


def _side(text: str) -> tuple[str | None, str]:
    name, colon, path = text.partition(":")
    return (name, path or ".") if colon and not text.startswith(("/", ".")) else (None, text)
