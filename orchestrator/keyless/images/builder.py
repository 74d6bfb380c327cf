"""Builds a recipe one step at a time. A step's image is named for its parent and its exact inputs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import trio

from keyless.backends import names
from keyless.backends.buildlog import BuildLog, build_log
from keyless.backends.seam import Build, ImageStore
from keyless.host.files import locked
from keyless.host.progress import Progress
from keyless.images import base, hostnet, recipes
from keyless.images.base import image_id
from keyless.images.dockerfiles import BASE_ARGUMENT, Dockerfile
from keyless.spec.errors import BuildError
from keyless.spec.recipe import BuildStep, Recipe
from keyless.spec.settings import Settings

type Status = Literal["ready", "to build", "stale", "missing"]


@dataclass(frozen=True)
class Layer:
    title: str
    status: Status
    reference: str | None = None
    id: str | None = None
    note: str = ""


@dataclass
class Builder:
    store: ImageStore
    settings: Settings
    host_variables: Mapping[str, str]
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
        return str((await self.layers(recipe))[-1].reference)

    async def layers(self, recipe: Recipe) -> list[Layer]:
        if isinstance(recipe.base, Path):
            layers = await self._dockerfile(recipe.base)
        else:
            layers = [await self._base(recipe.base, pinned=bool(recipe.steps))]
        for step in recipe.steps:
            parents = [layers[-1]]
            if step is recipes.BASICS:
                if await self._has_basics(layers[-1]):
                    continue
                parents.append(await self._default())
            make = partial(self._run_step, step, str(parents[0].id), parents[-1].id)
            inputs = [step.script, step.files] if step.files else step.script
            layers.append(await self._layer(step.name, step.title, parents, inputs, make))
        return layers

    async def _default(self) -> Layer:
        return (await self.layers(recipes.default(self.settings)))[-1]

    async def _has_basics(self, layer: Layer) -> bool:
        image = await self.store.find(layer.id) if layer.id else None
        return bool(image and image.labels.get(names.BASICS_LABEL))

    async def _run_step(
        self, step: BuildStep, parent: str, lender: str | None, reference: str, log: BuildLog
    ) -> None:
        labels, host = {names.TITLE_LABEL: step.title}, self.host_variables
        if step in (recipes.BASICS, recipes.DEFAULT[-1]):
            labels[names.BASICS_LABEL] = "yes"
        build = self._build(reference, labels, hostnet.build_variables(host), log)
        await self.store.run_step(build, step, parent, lender, hostnet.build_files(host))

    def _build(
        self, reference: str, labels: dict[str, str], variables: dict[str, str], log: BuildLog
    ) -> Build:
        needs_loopback = hostnet.needs_loopback(self.host_variables)
        return Build(reference, labels, variables, needs_loopback, self.settings.build_memory, log)

    async def _base(self, reference: str, *, pinned: bool = True) -> Layer:
        store, name = self.store, base.pin_of(reference) if pinned else reference
        if not self.refresh and (used := await image_id(store, name)):
            return Layer(reference, "ready", name, used)
        async with locked(self.settings.state_folder("locks") / names.digest(reference)):
            used = await image_id(store, name) or await base.find_local(store, reference)
            moved = (
                used
                and self.refresh
                and name not in self._done
                and await store.has_moved(reference, used, may_pull=pinned or not self.dry_run)
            )
            if self.dry_run:
                status: Status = "stale" if moved else "ready" if used else "missing"
                note = f"the tag has moved {moved}" if moved else "" if used else "to pull"
                return Layer(reference, status, name, used, note)
            if not used or moved == "in its registry":
                await self._once(reference, partial(base.fetch, store, reference, self.progress))
            if not used or moved:
                used = await base.find_local(store, reference)
            if pinned:
                await store.tag(str(used), name)
            self._done.add(name)
        return Layer(reference, "ready", name, used)

    async def _dockerfile(self, path: Path) -> list[Layer]:
        if self.dry_run and not path.exists():
            return [Layer(str(path), "missing", note="there is no such file")]
        assert self.is_private
        dockerfile = await trio.to_thread.run_sync(Dockerfile, self.store, path, self.is_private)
        bases = {position: await self._base(image) for position, image in dockerfile.bases().items()}
        default = [await self._default()] if dockerfile.wants_default else []

        async def make(reference: str, log: BuildLog) -> None:
            arguments = hostnet.dockerfile_arguments(self.host_variables)
            arguments |= {BASE_ARGUMENT: str(default[0].reference)} if default else {}
            log.hidden = hostnet.RUN_PREFIX
            build = self._build(reference, {names.TITLE_LABEL: str(path)}, arguments, log)
            pins = {position: str(layer.reference) for position, layer in bases.items()}
            await dockerfile.build(build, pins, fresh=self.force)

        parents = [*bases.values(), *default]
        return [*parents, await self._layer("dockerfile", str(path), parents, dockerfile.digest, make)]

    async def _layer(
        self,
        kind: str,
        title: str,
        parents: list[Layer],
        inputs: object,
        make: Callable[[str, BuildLog], Awaitable[None]],
    ) -> Layer:
        store = self.store
        reference = names.reference(kind, [[parent.id for parent in parents], inputs])

        async def build() -> None:
            with (
                self.progress.activity(f"building {title}") as shown,
                build_log(self.settings, reference, shown) as log,
            ):
                await make(reference, log)

        built = await image_id(store, reference)
        if self.dry_run:
            stale = any(parent.status != "ready" for parent in parents)
            return Layer(
                title,
                "stale" if built and stale else "to build" if self.force or not built else "ready",
                reference,
                built,
            )
        if self.force or not built:
            async with locked(self.settings.state_folder("locks") / names.digest(reference)):
                if reference not in self._done and (self.force or not await image_id(store, reference)):
                    await self._once(reference, build)
                    self._done.add(reference)
            built = await image_id(store, reference)
        return Layer(title, "ready", reference, built)

    async def _once(self, key: str, work: Callable[[], Awaitable[object]]) -> None:
        """What has failed for one recipe is not tried again for the next."""
        if key not in self._failed:
            try:
                await work()
                return
            except BuildError as error:
                self._failed[key] = error
        raise self._failed[key]
