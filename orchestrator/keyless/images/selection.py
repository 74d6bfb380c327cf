"""The images of one sandbox, and what they can tell about package registries."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from keyless import registries
from keyless.engines.engine import Engine
from keyless.errors import EngineError
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.images.facts import remembered
from keyless.images.progress import Progress
from keyless.sandbox.helper import Helper
from keyless.sandbox.plan import Plan
from keyless.workspaces import private
from keyless_gateway import Redactor
from keyless_policies.model import Policy


@dataclass(frozen=True)
class Images:
    builder: Builder
    name: str
    about: dict[str, Any]
    helper: Helper

    @classmethod
    async def prepare(cls, engine: Engine, plan: Plan, redactor: Redactor, progress: Progress) -> Self:
        is_private = private.kept_from_builds([(plan, redactor)], progress.warn)
        builder = Builder(engine, plan.settings, progress, is_private=is_private)
        name = await builder.build(plan.recipe or recipes.for_sandbox(plan.settings, plan.agent))
        helper = Helper(engine, await builder.build(recipes.sidecar(plan.settings)))
        return cls(builder, name, await engine.call(engine.api.inspect_image, name), helper)

    @property
    def env(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in (self.about["Config"] or {}).get("Env") or ())

    async def resolve(self, policy: Policy) -> registries.Resolved:
        resolved = await registries.resolve(policy, self._ask)
        for note in resolved.notes:
            self.builder.progress.warn(note)
        return resolved

    async def _ask(self, client: str) -> str:
        """An image may be someone else's, so pip's and npm's defaults come from our own."""
        builder, question = self.builder, registries.QUESTIONS[client]
        image = (
            self.about["Id"] if client == "apt" else await builder.build(recipes.default(builder.settings))
        )
        answer = await remembered(builder.settings, image, question, partial(self._run, image, client))
        return answer.decode(errors="replace")

    async def _run(self, image: str, client: str) -> bytes:
        code, answer = await Helper(self.builder.engine, image).run(
            ["/bin/sh", "-c", registries.QUESTIONS[client]], []
        )
        if code:
            raise EngineError(f"{client} in the image {image} could not say which registry it uses")
        return answer
