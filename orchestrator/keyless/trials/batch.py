"""Many trials: their images first, then so many at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import trio

from keyless import backends
from keyless.backends import names
from keyless.host.progress import Progress
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.images.dockerfiles import stages
from keyless.spec.errors import BuildError, TaskError
from keyless.spec.recipe import Recipe
from keyless.trials.phases import AGENT, VERIFIER, Phases, filled
from keyless.trials.results import Output, Result
from keyless.trials.task import Task, check_script, load_task
from keyless.trials.trial import Rules, Trial
from keyless.workspaces import acceptance, private
from keyless_gateway import SecretError, read_redactor

_BUILDS_AT_ONCE = 3
_PROMPT_BYTES = 100_000


@dataclass
class Batch:
    rules: Rules
    folders: Mapping[str, Path]
    attempts: int
    progress: Progress
    results: list[Result] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.output = Output(self.rules.output)
        self.tasks = {name: self._load(folder) for name, folder in self.folders.items()}

    def describe(self) -> Iterator[dict[str, object]]:
        for name, task in self.tasks.items():
            if isinstance(task, TaskError):
                yield {"task": name, "error": str(task)}
                continue
            phases, recipe = (
                Phases(self.rules.plan.policy, task, self.rules.default_network),
                self._recipe(task),
            )
            image = " + ".join([str(recipe.base), *(step.title for step in recipe.steps)])
            described = [phases.describe(phase, step) for step in task.steps for phase in (AGENT, VERIFIER)]
            yield {"task": name, "attempts": self.attempts, "image": image, "phases": described}

    async def run(self, jobs: int, report: Callable[[Result], None]) -> None:
        def finish(result: Result) -> None:
            self.results.append(result)
            report(result)

        async def attempt(result: Result) -> None:
            task, image = self.tasks[result.task], images.get(result.task, "")
            async with slots:
                folder = self.output.begin(result)
                if isinstance(task, TaskError) or isinstance(image, BuildError):
                    result.cause, result.error = (
                        ("task", str(task)) if isinstance(task, TaskError) else ("image", str(image))
                    )
                else:
                    result.notes += [
                        f"task.toml: {key} is not known, and has no effect"
                        for key in sorted(task.config.unknown_keys())
                    ]
                    with self.progress.activity(f"{result.task} #{result.attempt}", announced=False) as shown:
                        await Trial(self.rules, task, image, folder, result, shown).run(self.progress)
                self.output.save(result)
                finish(result)

        wanted = [self._blank(name, number) for number in range(1, self.attempts + 1) for name in self.tasks]
        earlier = [self.output.finished(result) for result in wanted]
        for result in filter(None, earlier):
            finish(result)
        pending = [result for result, done in zip(wanted, earlier, strict=True) if not done]
        images, slots = await self._images({result.task for result in pending}), trio.CapacityLimiter(jobs)
        async with trio.open_nursery() as nursery:
            for result in pending:
                nursery.start_soon(attempt, result)
                await trio.lowlevel.checkpoint()

    def _load(self, folder: Path) -> Task | TaskError:
        rules = self.rules
        try:
            task = load_task(folder, rules.output)
            if isinstance(task.base, Path):
                _check_dockerfile(task.base, rules.plan.settings.backend)
            known = {
                **rules.variables,
                **{name: "" for each in rules.plan.policy.secrets.values() for name in each.variables},
            }
            filled(
                task.config.environment.env | (task.config.solution.env if rules.agent == "oracle" else {}),
                known,
            )
            for step in task.steps:
                filled(step.verifier.env, known)
                if rules.agent == "oracle":
                    check_script(step.folder / "solution" / "solve.sh")
                elif rules.plan.agent and len(step.instruction.encode()) > _PROMPT_BYTES:
                    raise TaskError(
                        f"{step.folder}/instruction.md is over the limit of {_PROMPT_BYTES} bytes"
                    )
        except TaskError as error:
            return error
        return task

    def _blank(self, name: str, attempt: int) -> Result:
        rules, task = self.rules, self.tasks[name]
        policy = rules.plan.policy
        how = [
            rules.agent,
            rules.hardened,
            rules.default_network,
            [each.digest for each in policy.inputs],
            repr(policy.flags),
        ]
        inputs = names.digest([task.digest if isinstance(task, Task) else None, json.dumps(how)])
        return Result(task=name, attempt=attempt, agent=rules.agent, inputs=inputs)

    def _recipe(self, task: Task) -> Recipe:
        agent = self.rules.plan.agent
        return Recipe(
            task.base, (recipes.BASICS, *recipes.agent_steps(agent)) if agent and agent.install else ()
        )

    async def _images(self, needed: set[str]) -> dict[str, str | BuildError]:
        async def build(name: str, task: Task) -> None:
            seconds = task.config.environment.build_timeout_sec
            async with slots:
                try:
                    with trio.move_on_after(seconds):
                        await builder.build(Recipe(task.base, is_a_strangers=True))
                        images[name] = ""
                    if name not in images:
                        raise BuildError(f"it was not ready within the task's {seconds:g} s")
                    images[name] = await builder.build(self._recipe(task))
                except BuildError as error:
                    images[name] = BuildError(f"the image {task.base}: {error}")

        plan, images = self.rules.plan, dict[str, str | BuildError]()
        tasks = {name: task for name, task in self.tasks.items() if name in needed and isinstance(task, Task)}
        if not tasks:
            return images
        policy = acceptance.enforceable(plan.policy, plan.settings, [], self.progress.warn)
        redactor, problems = await read_redactor(policy, plan.secret_variables)
        if problems:  # what would fail every trial stops the run instead
            raise SecretError("\n".join(problems))
        is_private = private.kept_from_builds([(plan, redactor)], self.progress.warn)
        if plan.settings.backend != backends.LOCAL:
            async with backends.connect(plan.settings) as backend:
                builder = Builder.of(backend, plan, self.progress, is_private)
                slots = trio.CapacityLimiter(_BUILDS_AT_ONCE)
                await builder.build(recipes.sidecar(plan.settings))
                if any(isinstance(task.base, Path) for task in tasks.values()):
                    await builder.build(recipes.default(plan.settings))  # not on a task's clock
                async with trio.open_nursery() as nursery:
                    for name, task in tasks.items():
                        nursery.start_soon(build, name, task)
        return images


def _check_dockerfile(path: Path, backend: str | None) -> None:
    try:
        if backend != backends.LOCAL:
            stages.read(Recipe(path))
    except BuildError as error:
        raise TaskError(str(error)) from None
