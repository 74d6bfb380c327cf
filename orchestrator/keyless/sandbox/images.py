"""The images of one sandbox, and what they can tell about package registries."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import trio

from keyless import backends
from keyless.backends.facts import remembered
from keyless.backends.seam import Backend, Image
from keyless.host import registries
from keyless.host.progress import Progress
from keyless.host.registry_clients import logins_left_out
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.sandbox import programs
from keyless.sandbox.programs import Programs
from keyless.spec.errors import EngineError
from keyless.spec.plan import Plan
from keyless.spec.service import Service
from keyless.workspaces import private
from keyless_gateway import Redactor
from keyless_policies.model import Policy

_ANSWER_SECONDS = 60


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
        return cls(backend, plan, progress, await _found(backend, name), sidecar)

    async def of_service(self, service: Service, is_private: Callable[[Path], bool]) -> Image:
        name = await Builder.of(self.backend, self.plan, self.progress, is_private).build(service.recipe)
        return await _found(self.backend, name)

    async def programs_in(self, image: Image) -> Programs:
        async def ask() -> bytes:
            with trio.move_on_after(_ANSWER_SECONDS), suppress(EngineError):  # it may have no shell
                return await self.backend.output_of(image.id, programs.QUESTION) or b""
            return b""

        answer = await remembered(self.plan.settings, image.id, programs.QUESTION, ask) if image.id else b""
        return Programs(answer.decode(errors="replace"))

    async def resolve(self, policy: Policy) -> registries.Resolved:
        resolved = await registries.resolve(policy, self.plan.host_variables, self._ask)
        for note in logins_left_out(resolved):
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


async def _found(backend: Backend, name: str) -> Image:
    if not (image := await backend.images.find(name)):
        raise EngineError(f"the image {name} was removed just now: try again")
    return image
