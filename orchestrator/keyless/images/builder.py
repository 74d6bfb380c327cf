"""Builds a recipe one step at a time. A step's image is named for its parent and its exact inputs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import trio

from keyless.engines.engine import Engine
from keyless.errors import BuildError
from keyless.hostfiles import locked
from keyless.images import base, failures, names, recipes
from keyless.images.dockerfiles import Dockerfile
from keyless.images.failures import BuildLog
from keyless.images.names import image_id
from keyless.images.progress import Progress
from keyless.images.recipes import Recipe
from keyless.images.steps import run_step
from keyless.settings import Settings

type Status = Literal["ready", "to build", "stale", "missing"]


@dataclass(frozen=True)
class Stage:
    title: str
    status: Status
    reference: str | None = None
    id: str | None = None
    note: str = ""


@dataclass
class Builder:
    engine: Engine
    settings: Settings
    progress: Progress
    refresh: bool = False  # ask whether tags have moved, and follow them
    force: bool = False
    dry_run: bool = False
    # Says which files stay out of a Dockerfile's context. Without it, no Dockerfile can be built.
    is_private: Callable[[Path], bool] | None = None
    _done: set[str] = field(default_factory=set)
    _failed: dict[str, BuildError] = field(default_factory=dict)

    async def build(self, recipe: Recipe) -> str:
        """The image's name."""
        return str((await self.stages(recipe))[-1].reference)

    async def stages(self, recipe: Recipe) -> list[Stage]:
        if isinstance(recipe.base, Path):
            stages = await self._dockerfile(recipe.base)
        else:
            stages = [await self._base(recipe.base, pinned=bool(recipe.steps))]
        for step in recipe.steps:
            parents = [stages[-1]]
            if step is recipes.BASICS:
                if await self._has_basics(stages[-1]):
                    continue
                parents.append(await self._default())
            lender = parents[-1].id
            make = partial(run_step, self.engine, step, str(parents[0].id), lender=lender)
            stages.append(await self._stage(step.name, step.title, parents, step.script, make))
        return stages

    async def _default(self) -> Stage:
        return (await self.stages(recipes.default(self.settings)))[-1]

    async def _has_basics(self, stage: Stage) -> bool:
        about = stage.id and await self.engine.call(self.engine.api.inspect_image, stage.id)
        return bool(about and ((about["Config"] or {}).get("Labels") or {}).get(names.BASICS_LABEL))

    async def _base(self, reference: str, *, pinned: bool = True) -> Stage:
        engine, name = self.engine, base.pin_of(reference) if pinned else reference
        if not self.refresh and (used := await image_id(engine, name)):
            return Stage(reference, "ready", name, used)
        async with locked(self.settings.state_folder("locks") / names.digest(reference)):
            used = await image_id(engine, name) or await base.find_local(engine, reference)
            moved = (
                used
                and self.refresh
                and name not in self._done
                and await base.has_moved(engine, reference, used, may_pull=pinned or not self.dry_run)
            )
            if self.dry_run:
                status: Status = "stale" if moved else "ready" if used else "missing"
                note = f"the tag has moved {moved}" if moved else "" if used else "to pull"
                return Stage(reference, status, name, used, note)
            if not used or moved == "in its registry":
                await self._once(reference, partial(base.fetch, engine, reference, self.progress))
            if not used or moved:
                used = await base.find_local(engine, reference)
            if pinned:
                await engine.call(engine.api.tag, used, *name.split(":"), force=True)
            self._done.add(name)
        return Stage(reference, "ready", name, used)

    async def _dockerfile(self, path: Path) -> list[Stage]:
        if self.dry_run and not path.exists():
            return [Stage(str(path), "missing", note="there is no such file")]
        assert self.is_private
        dockerfile = await trio.to_thread.run_sync(Dockerfile, path, self.is_private)
        bases = {position: await self._base(image) for position, image in dockerfile.bases().items()}
        default = [await self._default()] if dockerfile.wants_default else []

        async def make(reference: str, *, memory: int, log: BuildLog) -> None:
            pins = {position: str(stage.reference) for position, stage in bases.items()}
            lent = default[0].reference if default else None
            await dockerfile.build(
                self.engine, reference, pins, lent, fresh=self.force, memory=memory, log=log
            )

        parents = [*bases.values(), *default]
        return [*parents, await self._stage("dockerfile", str(path), parents, dockerfile.digest, make)]

    async def _stage(
        self, kind: str, title: str, parents: list[Stage], inputs: str, make: Callable[..., Awaitable[None]]
    ) -> Stage:
        engine = self.engine
        reference = names.reference(kind, [[parent.id for parent in parents], inputs])

        async def build() -> None:
            with (
                self.progress.task(f"building {title}") as task,
                failures.build_log(self.settings, reference, task) as log,
            ):
                await make(reference, memory=self.settings.build_memory, log=log)

        built = await image_id(engine, reference)
        if self.dry_run:
            stale = any(parent.status != "ready" for parent in parents)
            return Stage(
                title,
                "stale" if built and stale else "to build" if self.force or not built else "ready",
                reference,
                built,
            )
        if self.force or not built:
            async with locked(self.settings.state_folder("locks") / names.digest(reference)):
                if reference not in self._done and (self.force or not await image_id(engine, reference)):
                    await self._once(reference, build)
                    self._done.add(reference)
            built = await image_id(engine, reference)
        return Stage(title, "ready", reference, built)

    async def _once(self, key: str, work: Callable[[], Awaitable[object]]) -> None:
        """What has failed for one recipe is not tried again for the next."""
        if key not in self._failed:
            try:
                await work()
                return
            except BuildError as error:
                self._failed[key] = error
        raise self._failed[key]
