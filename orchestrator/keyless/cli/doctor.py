"""`keyless doctor`."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import typer

from keyless import backends
from keyless.cli import flags
from keyless.cli.console import NO, run_async
from keyless.host.text import printable, size
from keyless.spec.errors import EngineError
from keyless_policies.errors import KeylessError

if TYPE_CHECKING:
    from keyless.spec.plan import Plan

_LEAST_MEMORY = 1800 * 1024**2  # a machine given 2 GB reports a little less


@flags.with_options(["backend", "wire", "runtime", "memory", "swap", "cpus", "pids"])
def doctor(**options: Any) -> None:
    """Check the engine, images, limits and wire, and name the fix for what is wrong."""
    plan, healthy = flags.plan_from(options), True
    checks: dict[str, Callable[[Plan], Awaitable[str]]] = {
        "state": _state,
        "engine": _engine,
        "memory": _memory,
        "images": _images,
        "wire": _wire,
        "limits": _limits,
    }
    for name, check in checks.items():
        try:
            print(printable(f"ok    {name:8}{run_async(check, plan)}"), flush=True)
        except KeylessError as error:
            healthy = False
            print(
                f"FAIL  {name:8}" + ("\n" + " " * 14).join(map(printable, str(error).splitlines())),
                flush=True,
            )
            if name in ("state", "engine", "images", "wire"):  # the rest would only repeat it
                break
    raise typer.Exit(0 if healthy else NO)


async def _state(plan: "Plan") -> str:
    from keyless_gateway import signing_key

    signing_key(plan.settings.state_folder("keys"))
    return str(plan.settings.state_dir)


async def _engine(plan: "Plan") -> str:
    async with backends.connect(plan.settings) as backend:
        return backend.describe()[0]


async def _memory(plan: "Plan") -> str:
    async with backends.connect(plan.settings) as backend:
        total = backend.describe()[1]
    if total < (needed := max(_LEAST_MEMORY, plan.settings.memory)):
        fix = "Give it more (Docker Desktop: Settings, Resources; Podman: `podman machine set --memory`)"
        lower = ", or lower --memory" if total >= _LEAST_MEMORY else ""
        raise EngineError(
            f"the engine's machine has {size(total)}, and a sandbox may need {size(needed)}. {fix}{lower}"
        )
    return f"{size(total)} in the engine's machine"


async def _images(plan: "Plan") -> str:
    from keyless.host.progress import Progress
    from keyless.images import recipes
    from keyless.images.builder import Builder

    async with backends.connect(plan.settings) as backend:
        builder = Builder.of(backend, plan, Progress())
        return " and ".join(
            [await builder.build(recipe(plan.settings)) for recipe in (recipes.default, recipes.sidecar)]
        )


async def _wire(plan: "Plan") -> str:
    from keyless.demo.tour import round_trip
    from keyless.images import recipes

    unlimited = plan.settings.model_copy(update={"memory": 0, "cpus": 0, "pids": 0})
    await round_trip(
        replace(
            plan,
            configuration=replace(plan.configuration, settings=unlimited),
            recipe=recipes.default(unlimited),
        )
    )
    return "a sandbox's request was judged, given its key, and scrubbed"


async def _limits(plan: "Plan") -> str:
    from keyless.host.progress import Progress
    from keyless.sandbox.opening import open_sandbox

    settings = plan.settings
    async with open_sandbox(replace(plan, command=["keyless", "doctor"]), Progress()):
        limits = {
            "memory": settings.memory and size(settings.memory),
            "CPUs": settings.cpus,
            "processes": settings.pids,
        }
        return "enforced: " + (
            ", ".join(f"{name} {value}" for name, value in limits.items() if value) or "none was asked for"
        )
