"""The images of one sandbox, and what they can tell about package registries."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from keyless import backends
from keyless.backends.facts import remembered
from keyless.backends.seam import Backend, Image
from keyless.host import registries
from keyless.host.progress import Progress
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.spec.errors import EngineError
from keyless.spec.plan import Plan
from keyless.workspaces import private
from keyless_gateway import Redactor
from keyless_policies.model import Policy


@dataclass(frozen=True)
class Images:
    backend: Backend
    plan: Plan
    progress: Progress
    image: Image  # with no engine, it has no name and stands for the host
    sidecar: str = ""

    @classmethod
    async def prepare(cls, backend: Backend, plan: Plan, redactor: Redactor, progress: Progress) -> Self:
        if plan.settings.backend == backends.LOCAL:
            return cls(backend, plan, progress, Image("", "", {"PATH": plan.host_variables.get("PATH", "")}))
        is_private = private.kept_from_builds([(plan, redactor)], progress.warn)
        builder = Builder.of(backend, plan, progress, is_private)
        name = await builder.build(plan.recipe or recipes.for_sandbox(plan.settings, plan.agent))
        sidecar = await builder.build(recipes.sidecar(plan.settings))
        if not (image := await backend.images.find(name)):
            raise EngineError(f"the image {name} was removed just now: try again")
        return cls(backend, plan, progress, image, sidecar)

    async def resolve(self, policy: Policy) -> registries.Resolved:
        resolved = await registries.resolve(policy, self.plan.host_variables, self._ask)
        for note in resolved.notes:
            self.progress.warn(note)
        return resolved

    async def _ask(self, client: str) -> bytes:
        """An image may be someone else's, so pip's and npm's defaults come from our own."""
        plan, image = self.plan, self.image.id
        if client == registries.OUR_APT:
            client, image = "apt", self.sidecar
        if not image:
            return await self._run(image, client)
        if client != "apt":
            image = await Builder.of(self.backend, plan, self.progress).build(recipes.default(plan.settings))
        return await remembered(
            plan.settings, image, registries.QUESTIONS[client], partial(self._run, image, client)
        )

    async def _run(self, image: str, client: str) -> bytes:
        if (answer := await self.backend.output_of(image, registries.QUESTIONS[client])) is None:
            where = f"in the image {image}" if image else "on this machine"
            raise EngineError(
                f"the {client} preset needs a {client} {where} that can say which registry it uses"
            )
        return answer
