"""`keyless up`, `exec`, `cp`, `ps`, `stop`, `rm` and `gc`."""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyless import backends
from keyless.cli import flags
from keyless.cli.console import NO, JsonFlag, run_async
from keyless.cli.run import Words
from keyless.cli.table import print_columns
from keyless.host.files import try_lock
from keyless.host.text import counted, printable, say
from keyless.library.named.records import Place
from keyless.spec.errors import SandboxLost, UsageError, WorkspaceError
from keyless.spec.settings import Settings, configure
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
def up(name: Name, **options: Any) -> None:
    """Start a sandbox that stays. Its /workspace is kept when it stops."""
    plan = replace(flags.plan_from(options), name=name)
    from keyless.library.named import detached

    detached.start(plan, quiet=bool(options["quiet"]))
    if not options["quiet"]:
        say(f"{name} is up. Next: keyless exec {name} -- CMD")


@flags.with_options(["env", "timeout"])
def exec_(
    name: Name,
    command: Words = None,
    cwd: Annotated[
        str | None, typer.Option("-w", "--cwd", metavar="DIR", help="Default: /workspace.")
    ] = None,
    user: Annotated[
        str | None, typer.Option("-u", "--user", metavar="USER", help="Default: its own.")
    ] = None,
    **options: Any,
) -> None:
    """Run a command in a named sandbox. Exit codes are those of `run`."""
    from keyless.cli.foreground import exec_in_foreground
    from keyless.spec.command import Command

    given = configure(
        flags={key: Setting(value, f"--{key}") for key, value in options.items() if value}
    ).settings
    env = given.env if options["env"] else {}
    if (record := _known(name).read()) and record.backend == backends.LOCAL:
        say(f"WARNING: {name} is not a sandbox, so this runs on your machine")
    wanted = Command(command or (), user, cwd, env, given.timeout if options["timeout"] else None)

    async def run() -> int:
        code = await exec_in_foreground(sandbox := await _running(name), wanted)
        await sandbox.catch_up()
        _pass_on_messages(_known(name))
        return code

    raise typer.Exit(run_async(run))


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
            return await Operations(await _running(to_name or "")).copy_in(from_path, to_path)
        for note in await Operations(await _running(from_name)).copy_out(from_path, to_path):
            say(note)

    run_async(copy)
    _pass_on_messages(_known(from_name or to_name or ""))


def ps(as_json: JsonFlag = False) -> None:
    """List named sandboxes, running or stopped."""
    from keyless.library.named.remote import RemoteSandbox

    rows = []
    for place in Place.all(configure().settings):
        if (record := place.read()) and not (record.unnamed and _is_in_use(place)):
            about = run_async(RemoteSandbox(place.socket).about) or {}
            facts = {name: about.get(name) for name in ("run", "started", "owner")}
            state, policy = ("running", about["policy"]["path"]) if about else ("stopped", None)
            rows.append(
                {"name": record.name, "state": state, **facts, "policy": policy, "volume": record.volume}
            )
    if as_json:
        print("".join(f"{json.dumps(row)}\n" for row in rows), end="")
        return
    print_columns(["name", "state", "run", "policy"], rows)


def stop(names: Names) -> None:
    """Stop named sandboxes, and keep their workspaces."""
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
    for place in [_known(name) for name in dict.fromkeys(names)]:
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


def _known(name: str) -> Place:
    if not (place := Place.of(configure().settings, name)).read():
        raise UsageError(f"there is no sandbox named {name}: `keyless ps` lists them")
    return place


async def _running(name: str) -> "RemoteSandbox":
    from keyless.library.named.remote import RemoteSandbox

    remote = RemoteSandbox((place := _known(name)).socket)
    about = await remote.about()
    _pass_on_messages(place)
    if not about:
        raise SandboxLost(f"{name} is not running: start it with `keyless up {name}`")
    return remote


def _pass_on_messages(place: Place) -> None:
    with suppress(FileNotFoundError):
        for line in place.messages.read_text(errors="replace").splitlines():
            say(line.removeprefix("keyless: "))
        os.truncate(place.messages, 0)  # its owner may have it open


def _side(text: str) -> tuple[str | None, str]:
    name, colon, path = text.partition(":")
    return (name, path or ".") if colon and not text.startswith(("/", ".")) else (None, text)
