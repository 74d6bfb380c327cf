"""Builds a recipe one step at a time. A step's image is named for its parent and its exact inputs."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import trio

from keyless.backends import names
from keyless.backends.buildlog import build_log
from keyless.backends.facts import remembered
from keyless.backends.seam import Backend, Image, ImageStore
from keyless.host import registries
from keyless.host.files import locked
from keyless.host.progress import Progress
from keyless.images import base, recipes
from keyless.images.base import image_id
from keyless.images.dockerfiles import stages
from keyless.images.dockerfiles.context import Context
from keyless.images.dockerfiles.execution import Execution
from keyless.images.network import Network, Way, open_network
from keyless.images.steps import Build, run_step
from keyless.spec.errors import BuildError
from keyless.spec.plan import Plan
from keyless.spec.recipe import BuildStep, Recipe
from keyless.spec.settings import Settings
from keyless_policies.model import Policy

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
    backend: Backend
    settings: Settings
    host_variables: Mapping[str, str]
    progress: Progress
    policy: Policy = field(default_factory=Policy)  # its `deny` and `upstream` hold for builds too
    # Says which files stay out of a Dockerfile's context. Without it, no Dockerfile can be built.
    is_private: Callable[[Path], bool] | None = None
    refresh: bool = False  # ask whether tags have moved, and follow them
    force: bool = False
    dry_run: bool = False
    _done: set[str] = field(default_factory=set)
    _failed: dict[str, BuildError] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        backend: Backend,
        plan: Plan,
        progress: Progress,
        is_private: Callable[[Path], bool] | None = None,
    ) -> Self:
        return cls(backend, plan.settings, plan.host_variables, progress, plan.policy, is_private)

    @property
    def store(self) -> ImageStore:
        return self.backend.images

    async def build(self, recipe: Recipe) -> str:
        """The image's name."""
        return str((await self.layers(recipe))[-1].reference)

    async def layers(self, recipe: Recipe) -> list[Layer]:
        if isinstance(recipe.base, Path):
            layers = await self._dockerfile(recipe, recipe.base)
        else:
            layers = [
                await self._base(recipe.base, pinned=bool(recipe.steps), is_a_strangers=recipe.is_a_strangers)
            ]
        for step in recipe.steps:
            parents = [layers[-1]]
            if step is recipes.BASICS:
                if layers[-1].id and (await self._image(layers[-1])).labels.get(names.BASICS_LABEL):
                    continue
                parents.append(await self._default())
            inputs = [step.script, step.files] if step.files else step.script
            layers.append(
                await self._layer(
                    step.name, step.title, parents, inputs, partial(self._run_step, step, parents)
                )
            )
        return layers

    async def _default(self) -> Layer:
        return (await self.layers(recipes.default(self.settings)))[-1]

    async def _image(self, layer: Layer) -> Image:
        if not (image := await self.store.find(str(layer.id))):
            raise BuildError(f"the image {layer.title} was removed just now: try again")
        return image

    async def _run_step(self, step: BuildStep, parents: list[Layer], build: Build) -> None:
        if step in (recipes.BASICS, recipes.DEFAULT[-1]):
            build.labels = {**build.labels, names.BASICS_LABEL: "yes"}
        if step in (recipes.SIDECAR, *recipes.DEFAULT):
            build.connect = partial(
                build.connect, str(parents[0].id), needs_sidecar=step is not recipes.SIDECAR
            )
        await run_step(build, step, await self._image(parents[0]), await self._image(parents[-1]))

    async def _connect(
        self, stack: AsyncExitStack, title: str, ours: str = "", *, needs_sidecar: bool = True
    ) -> Network:
        """Only an image of `ours` is asked where packages come from: the default, or what that is being built on."""

        async def ask() -> bytes:
            return await self.backend.output_of(ours, registries.EVERY_QUESTION) or b""

        once = replace(self, force=False, refresh=False)
        ours = ours or await once.build(recipes.default(self.settings))
        sidecar = await once.build(recipes.sidecar(self.settings)) if needs_sidecar else ours
        defaults = registries.urls_in(await remembered(self.settings, ours, registries.EVERY_QUESTION, ask))
        way = Way(self.policy, self.host_variables, defaults, sidecar, needs_sidecar)
        return await stack.enter_async_context(open_network(self.store, self.settings, way, title))

    async def _base(self, reference: str, *, pinned: bool = True, is_a_strangers: bool = False) -> Layer:
        store, name = self.store, base.pin_of(reference) if pinned else reference
        if not self.refresh and (used := await image_id(store, name)):
            return Layer(reference, "ready", name, used)
        async with locked(self.settings.state_folder("locks") / names.digest(reference)):
            pulled = self.settings.state_folder("pulled") / names.digest(reference)
            used = await image_id(store, name) or await base.find_local(store, reference)
            moved = (
                used
                and self.refresh
                and name not in self._done
                and await store.has_moved(
                    reference, used, may_pull=pinned or not self.dry_run, was_pulled=pulled.exists()
                )
            )
            if is_a_strangers and not used:
                await base.refuse_private_registry(reference)
            if self.dry_run:
                status: Status = "stale" if moved else "ready" if used else "missing"
                note = f"the tag has moved {moved}" if moved else "" if used else "to pull"
                return Layer(reference, status, name, used, note)
            if not used or moved == "in its registry":
                await self._once(reference, partial(base.fetch, store, reference, self.progress))
                pulled.touch()
            if not used or moved:
                used = await base.find_local(store, reference)
            if pinned:
                await store.tag(str(used), name)
            self._done.add(name)
        return Layer(reference, "ready", name, used)

    async def _dockerfile(self, recipe: Recipe, path: Path) -> list[Layer]:
        if self.dry_run and not path.exists():
            return [Layer(str(path), "missing", note="there is no such file")]
        assert self.is_private
        dockerfile = stages.read(recipe, self.store.machine)
        context = await trio.to_thread.run_sync(Context, path, recipe.context, self.store, self.is_private)
        bases = {
            name: await (self._default() if name == stages.DEFAULT else self._base(name, is_a_strangers=True))
            for name in dockerfile.images
        }

        images = {name: await self._image(layer) for name, layer in bases.items() if layer.id}
        for name in (stage.base for stage in dockerfile.stages if isinstance(stage.base, str)):
            if name in images and images[name].has_triggers:
                raise BuildError(
                    f"cannot build {path}: {name} has ONBUILD instructions, which are not supported"
                )

        async def make(build: Build) -> None:
            if any(stage.base == stages.SCRATCH for stage in dockerfile.stages):
                images[stages.SCRATCH] = await base.scratch(self.store)
            default = partial(replace(self, force=False, refresh=False).build, recipes.default(self.settings))
            await Execution(
                dockerfile,
                context,
                self.store,
                build,
                images,
                default,
                self.settings.state_folder("locks"),
                self.force,
            ).run()

        parents, inputs = list(bases.values()), [dockerfile.text, context.digest]
        inputs += [repr([sorted(recipe.arguments.items()), recipe.target])] * bool(
            recipe.arguments or recipe.target
        )
        return [
            *parents,
            await self._layer("dockerfile", str(path), parents, inputs, make),
        ]

    async def _layer(
        self,
        kind: str,
        title: str,
        parents: list[Layer],
        inputs: object,
        make: Callable[[Build], Awaitable[None]],
    ) -> Layer:
        store = self.store
        reference = names.reference(kind, [[parent.id for parent in parents], inputs])

        async def build() -> None:
            with (
                self.progress.activity(f"building {title}") as shown,
                build_log(self.settings, reference, shown) as log,
            ):
                labels, memory = {names.TITLE_LABEL: title}, self.settings.build_memory
                async with AsyncExitStack() as stack:
                    await make(
                        Build(store, reference, labels, memory, log, partial(self._connect, stack, title))
                    )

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
