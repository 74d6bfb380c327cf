"""`keyless image`."""

from collections.abc import Callable, Iterable, Mapping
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
    from keyless.sandbox.plan import Plan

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
    flags.choose(backend)
    from keyless.images import recipes

    plans = _plans(files or [], options)
    own = {} if files or any(options.values()) else {"the sidecar": recipes.sidecar(configure().settings)}
    results = run_async(lambda: _stages(plans, own, refresh=True, force=force, dry_run=dry_run))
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
        (result,) = run_async(_stages, {}, {"default": recipes.default(configure().settings)}).values()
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
    plans = _plans(files or [], {})
    own = {"the default": recipes.default(settings), "the sidecar": recipes.sidecar(settings)}

    async def remove() -> list[store.Image]:
        kept = set()
        for result in (await _stages(plans, own, dry_run=True)).values():
            if isinstance(result, BuildError):
                raise result
            kept |= {stage.reference for stage in result}
        with closing(await Engine.connect(configure().settings.backend)) as engine:
            return await store.prune(engine, kept, dry_run=dry_run)

    for image in (removed := run_async(remove)):
        print(printable(f"{image.name}  {image.title}"))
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


async def _stages(
    plans: Mapping[str, "Plan"], own: Mapping[str, "Recipe"], **how: bool
) -> dict[str, "list[Stage] | BuildError"]:
    import trio

    from keyless.engines.engine import Engine
    from keyless.images import recipes
    from keyless.images.builder import Builder
    from keyless.images.progress import Progress
    from keyless_gateway import ungrouped

    wanted = {name: recipes.for_sandbox(plan.settings, plan.agent) for name, plan in plans.items()} | dict(
        own
    )
    takes_input = any(plan.settings.dockerfile or plan.settings.install for plan in plans.values())
    is_private = await _kept_from_builds(plans.values()) if takes_input else None

    async def one(name: str) -> None:
        async with slots:
            try:
                results[name] = await builder.stages(wanted[name])
            except BuildError as error:
                results[name] = error

    results: dict[str, list[Stage] | BuildError] = {name: [] for name in wanted}
    slots = trio.CapacityLimiter(_AT_ONCE)
    with closing(await Engine.connect(configure().settings.backend)) as engine, ungrouped():
        builder = Builder(engine, configure().settings, Progress(), is_private=is_private, **how)  # type: ignore[arg-type]
        async with trio.open_nursery() as nursery:
            for name in wanted:
                nursery.start_soon(one, name)
    return results
