"""`keyless image`."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyless import backends
from keyless.cli import flags
from keyless.cli.console import ENGINE_FAILED, Command, group, run_async
from keyless.cli.table import print_columns
from keyless.host.text import counted, printable, say, size
from keyless.spec.errors import BuildError
from keyless.spec.settings import Settings

if TYPE_CHECKING:
    from keyless.backends.seam import Image
    from keyless.images.builder import Layer
    from keyless.spec.plan import Plan
    from keyless.spec.recipe import Recipe

app = group("Manage the images that sandboxes run. Each engine has its own.")

_AT_ONCE = 3
Files = Annotated[
    list[Path] | None, typer.Argument(metavar="[FILE...]", help="Policy files, or Dockerfiles.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")]


@app.command(cls=Command)
@flags.with_options(["policy", "use", "secret", "image", "from_", "dockerfile", "install", "agent"])
def build(
    files: Files = None,
    dry_run: DryRun = False,
    force: Annotated[bool, typer.Option("--force", help="Build every step again.")] = False,
    backend: flags.Backend = None,
    **options: Any,
) -> None:
    """Build what is missing or stale. `run` builds what is missing by itself."""
    settings = flags.settings_with(backend)
    from keyless.images import recipes

    plans = _plans(files or [], options)
    own = {} if files or any(options.values()) else {"the sidecar": recipes.sidecar(settings)}
    results = run_async(lambda: _layers(settings, plans, own, refresh=True, force=force, dry_run=dry_run))
    for name, result in results.items():
        if isinstance(result, BuildError):
            say(f"{name}: {result}")
        elif dry_run:
            print(printable(name))
            for layer in result:
                print(
                    printable(
                        f"  {layer.status:8}  {layer.title}" + (f" ({layer.note})" if layer.note else "")
                    )
                )
        else:
            print(printable(f"{result[-1].reference}  {name}"))
    if any(isinstance(result, BuildError) for result in results.values()):
        raise typer.Exit(ENGINE_FAILED)


@app.command(cls=Command)
def ls(
    default: Annotated[bool, typer.Option("--default", help="Print only the default image's name.")] = False,
    backend: flags.Backend = None,
) -> None:
    """List the images that keyless made."""
    settings = flags.settings_with(backend)
    from keyless.images import recipes, store

    if default:
        (result,) = run_async(_layers, settings, {}, {"default": recipes.default(settings)}).values()
        if isinstance(result, BuildError):
            raise result
        return print(result[-1].reference)

    async def listed() -> "list[tuple[Image, str]]":
        async with backends.connect(settings) as connected:
            return await store.list_images(connected.images)

    rows = [
        {
            "image": each.name[:40],
            "size": size(each.size),
            "built": f"{datetime.fromtimestamp(each.created):%Y-%m-%d %H:%M}",
            "holds": title[:80],
        }
        for each, title in run_async(listed)
    ]
    print_columns(["image", "size", "built", "holds"], rows)


@app.command(cls=Command)
def prune(files: Files = None, dry_run: DryRun = False, backend: flags.Backend = None) -> None:
    """Remove our images, except the default, those in use, and those that these files need."""
    from keyless.images import recipes, store

    settings = flags.settings_with(backend)
    plans = _plans(files or [], {})
    own = {"the default": recipes.default(settings), "the sidecar": recipes.sidecar(settings)}

    async def remove() -> "list[tuple[Image, str]]":
        kept = set()
        for result in (await _layers(settings, plans, own, dry_run=True)).values():
            if isinstance(result, BuildError):
                raise result
            kept |= {layer.reference for layer in result}
        async with backends.connect(settings) as connected:
            return await store.prune(connected.images, kept, dry_run=dry_run)

    for image, title in (removed := run_async(remove)):
        print(printable(f"{image.name}  {title}"))
    say(f"{'would remove' if dry_run else 'removed'} {counted(len(removed), 'image')}")


def _plans(files: list[Path], options: Mapping[str, Any]) -> dict[str, "Plan"]:
    def plan(file: Path) -> "Plan":
        is_dockerfile = "dockerfile" in file.name.lower() and file.suffix not in (".yaml", ".yml")
        return flags.plan_from({**options, "dockerfile" if is_dockerfile else "policy": file})

    if files:
        return {str(file): plan(file) for file in files}
    return {"the given options" if any(options.values()) else "the default image": flags.plan_from(options)}


async def _kept_from_builds(plans: Iterable["Plan"]) -> Callable[[Path], bool]:
    """As for a run, but a secret that cannot be read is no error: images are also built where there are no keys."""
    from keyless.workspaces import acceptance, private
    from keyless_gateway import read_redactor

    known = []
    for plan in plans:
        policy = acceptance.enforceable(plan.policy, plan.settings, [], say)
        redactor, problems = await read_redactor(policy, plan.secret_variables)
        for problem in problems:
            say(f"the build is not searched for the {problem}")
        private.refuse_real_values(redactor, plan.settings.install, {})
        known.append((plan, redactor))
    return private.kept_from_builds(known, say)


async def _layers(
    settings: Settings, plans: Mapping[str, "Plan"], own: Mapping[str, "Recipe"], **how: bool
) -> dict[str, "list[Layer] | BuildError"]:
    from dataclasses import replace

    import trio

    from keyless.host.progress import Progress
    from keyless.images import recipes
    from keyless.images.builder import Builder
    from keyless_gateway import ungrouped

    wanted = {name: recipes.for_sandbox(plan.settings, plan.agent) for name, plan in plans.items()} | dict(
        own
    )
    takes_input = any(plan.settings.dockerfile or plan.settings.install for plan in plans.values())
    is_private = await _kept_from_builds(plans.values()) if takes_input else None

    async def one(name: str) -> None:
        async with slots:
            try:
                policy = plans[name].policy if name in plans else builder.policy
                results[name] = await replace(builder, policy=policy).layers(wanted[name])
            except BuildError as error:
                results[name] = error

    results: dict[str, list[Layer] | BuildError] = {name: [] for name in wanted}
    slots = trio.CapacityLimiter(_AT_ONCE)
    with ungrouped():
        async with backends.connect(settings) as backend, trio.open_nursery() as nursery:
            builder = Builder(backend, settings, os.environ, Progress(), is_private=is_private, **how)  # type: ignore[arg-type]
            for name in wanted:
                nursery.start_soon(one, name)
    return results
