"""`keyless image`."""

from collections.abc import Mapping
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyless.cli import flags
from keyless.cli.console import ENGINE_FAILED, Command, group, run_async
from keyless.cli.table import print_columns
from keyless.errors import BuildError
from keyless.settings import configure
from keyless.text import counted, printable, say, size

if TYPE_CHECKING:
    from keyless.images.builder import Stage
    from keyless.images.recipes import Recipe

app = group("Manage the images that sandboxes run. Each engine has its own.")

_AT_ONCE = 3
Files = Annotated[
    list[Path] | None, typer.Argument(metavar="[FILE...]", help="Policy files, or Dockerfiles.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")]


@app.command(cls=Command)
@flags.with_options(["image", "from_", "dockerfile", "install", "agent"])
def build(
    files: Files = None,
    dry_run: DryRun = False,
    force: Annotated[bool, typer.Option("--force", help="Build every step again.")] = False,
    backend: flags.Backend = None,
    **options: Any,
) -> None:
    """Build what is missing or stale. `run` builds what is missing by itself."""
    flags.choose(backend)
    wanted = _recipes(files or [], options)
    results = run_async(lambda: _stages(wanted, refresh=True, force=force, dry_run=dry_run))
    for name, result in results.items():
        if isinstance(result, BuildError):
            say(f"{name}: {result}")
        elif dry_run:
            print(printable(name))
            for stage in result:
                print(
                    printable(
                        f"  {stage.status:8}  {stage.title}" + (f" ({stage.note})" if stage.note else "")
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
    flags.choose(backend)
    from keyless.engines.engine import Engine
    from keyless.images import recipes, store

    if default:
        (result,) = run_async(_stages, {"default": recipes.default(configure().settings)}).values()
        if isinstance(result, BuildError):
            raise result
        return print(result[-1].reference)

    async def listed() -> list[store.Image]:
        with closing(await Engine.connect(configure().settings.backend)) as engine:
            return await store.list_images(engine)

    rows = [
        {
            "image": each.name[:40],
            "size": size(each.size),
            "built": f"{datetime.fromtimestamp(each.created):%Y-%m-%d %H:%M}",
            "holds": each.title[:80],
        }
        for each in run_async(listed)
    ]
    print_columns(["image", "size", "built", "holds"], rows)


@app.command(cls=Command)
def prune(files: Files = None, dry_run: DryRun = False, backend: flags.Backend = None) -> None:
    """Remove our images, except the default, those in use, and those that these files need."""
    from keyless.engines.engine import Engine
    from keyless.images import recipes, store

    flags.choose(backend)
    settings = configure().settings
    wanted = {
        "default": recipes.default(settings),
        "sidecar": recipes.sidecar(settings),
        **_recipes(files or [], {}),
    }

    async def remove() -> list[store.Image]:
        kept = set()
        for result in (await _stages(wanted, dry_run=True)).values():
            if isinstance(result, BuildError):
                raise result
            kept |= {stage.reference for stage in result}
        with closing(await Engine.connect(configure().settings.backend)) as engine:
            return await store.prune(engine, kept, dry_run=dry_run)

    for image in (removed := run_async(remove)):
        print(printable(f"{image.name}  {image.title}"))
    say(f"{'would remove' if dry_run else 'removed'} {counted(len(removed), 'image')}")


def _recipes(files: list[Path], options: Mapping[str, Any]) -> dict[str, "Recipe"]:
    from keyless.images import recipes

    def recipe(**more: object) -> "Recipe":
        plan = flags.plan_from({**options, **more})
        return recipes.for_sandbox(plan.settings, plan.agent)

    if files:
        return {
            str(file): recipe(dockerfile=file)
            if "dockerfile" in file.name.lower() and file.suffix not in (".yaml", ".yml")
            else recipe(policy=file)
            for file in files
        }
    if any(options.values()):
        return {"the given options": recipe()}
    return {"the default image": recipe(), "the sidecar": recipes.sidecar(configure().settings)}


async def _stages(wanted: Mapping[str, "Recipe"], **how: bool) -> dict[str, "list[Stage] | BuildError"]:
    import trio

    from keyless.engines.engine import Engine
    from keyless.images.builder import Builder
    from keyless.images.progress import Progress
    from keyless_gateway.errors import ungrouped

    async def one(name: str) -> None:
        async with slots:
            try:
                results[name] = await builder.stages(wanted[name])
            except BuildError as error:
                results[name] = error

    results: dict[str, list[Stage] | BuildError] = {name: [] for name in wanted}
    slots = trio.CapacityLimiter(_AT_ONCE)
    with closing(await Engine.connect(configure().settings.backend)) as engine, ungrouped():
        builder = Builder(engine, configure().settings, Progress(), **how)  # type: ignore[arg-type]
        async with trio.open_nursery() as nursery:
            for name in wanted:
                nursery.start_soon(one, name)
    return results
