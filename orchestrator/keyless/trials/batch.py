"""Many trials: their images first, then so many at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import trio

from keyless import backends
from keyless.backends import names
from keyless.host.progress import Progress
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.services.checking import checked_services
from keyless.spec.errors import BuildError, TaskError, UsageError
from keyless.spec.recipe import Recipe
from keyless.spec.service import Service
from keyless.trials.config import MAIN
from keyless.trials.environment import Environment
from keyless.trials.phases import AGENT, VERIFIER, Phases, filled
from keyless.trials.results import Output, Result
from keyless.trials.task import Task, check_script, load_task
from keyless.trials.trial import Rules, Trial
from keyless.workspaces import acceptance, private
from keyless_gateway import SecretError, read_redactor
from keyless_policies.errors import PolicyError

type _Images = dict[Environment, str]

_BUILDS_AT_ONCE = 3
_PROMPT_BYTES = 100_000
_MAY_PASS = ("sandbox", "model", "network", "image")
_SETTINGS_THAT_COUNT = (
    "model",
    "agent_arg",
    "memory",
    "swap",
    "cpus",
    "pids",
    "disk",
    "budget",
    "runtime",
    "ask",
    "host_port",
)


@dataclass
class Batch:
    rules: Rules
    folders: Mapping[str, Path]
    attempts: int
    progress: Progress
    retries: int = 0
    results: list[Result] = field(default_factory=list)
    tasks: dict[str, Task | TaskError] = field(default_factory=dict)
    _services: dict[Environment, list[Service]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.output = Output(self.rules.output)

    async def load(self) -> None:
        """Whatever a run would refuse a task for is found here."""
        for name, folder in self.folders.items():
            try:
                self.tasks[name] = await self._load(folder)
            except (TaskError, UsageError, BuildError, PolicyError) as error:
                self.tasks[name] = TaskError(str(error))

    def describe(self) -> Iterator[dict[str, object]]:
        rules = self.rules
        for name, task in self.tasks.items():
            if isinstance(task, TaskError):
                yield {"task": name, "error": str(task)}
                continue
            recipe = self._recipe(task, task.environment)
            image = " + ".join([str(recipe.base), *(step.title for step in recipe.steps)])
            described = [
                Phases(rules.plan.policy, environment, rules.default_network).describe(phase, step)
                for step in task.steps
                for phase, environment in (
                    (AGENT, task.environment),
                    (VERIFIER, step.verifier_environment or task.environment),
                )
            ]
            services = [each.name for each in self._services[task.environment] if not each.is_main]
            yield {
                "task": name,
                "attempts": self.attempts,
                "image": image,
                "services": services,
                "notes": task.notes,
                "has_separate_verifier": any(step.verifier_environment for step in task.steps),
                "phases": described,
            }

    async def run(self, jobs: int, report: Callable[[Result], None]) -> None:
        def finish(result: Result) -> None:
            self.results.append(result)
            report(result)

        async def attempt(blank: Result) -> None:
            for tries in range(1, self.retries + 2):
                async with slots:
                    await self._try(
                        result := blank.model_copy(deep=True, update={"tries": tries}),
                        images.get(blank.task, {}),
                    )
                if result.cause not in _MAY_PASS or tries > self.retries:
                    return finish(result)
                self.progress.warn(f"trying again: {result.line()}")
                await trio.sleep(min(2 ** (tries - 1), 60))
                if result.cause == "image":
                    images.update(await self._images({blank.task}))

        self.output.check_choices(choices := self._choices())
        wanted = [
            self._blank(name, number, choices)
            for number in range(1, self.attempts + 1)
            for name in self.tasks
        ]
        earlier = [self.output.finished(result) for result in wanted]
        if any(each and not each.choices for each in earlier):
            self.progress.warn(
                "its earlier results do not record their model, variables or limits, so those cannot be compared"
            )
        for result in filter(None, earlier):
            finish(result)
        pending = [result for result, done in zip(wanted, earlier, strict=True) if not done]
        images, slots = await self._images({result.task for result in pending}), trio.CapacityLimiter(jobs)
        async with trio.open_nursery() as nursery:
            for result in pending:
                nursery.start_soon(attempt, result)
                await trio.lowlevel.checkpoint()

    async def _try(self, result: Result, images: _Images | BuildError) -> None:
        task, folder = self.tasks[result.task], self.output.begin(result)
        if isinstance(task, TaskError):
            result.cause, result.error = "task", str(task)
        elif isinstance(images, BuildError):
            result.cause, result.error = "image", str(images)
        else:
            result.notes += task.notes
            with self.progress.activity(f"{result.task} #{result.attempt}", announced=False) as shown:
                await Trial(self.rules, task, images, folder, result, shown, self.progress).run()
        self.output.save(result)

    async def _load(self, folder: Path) -> Task:
        rules, task = self.rules, load_task(folder, self.rules.output)
        for environment in task.environments:
            self._services[environment] = await checked_services(rules.plan_for(task, environment))
        known = {
            **rules.variables,
            **{name: "" for each in rules.plan.policy.secrets.values() for name in each.variables},
        }
        filled(task.config.solution.env if rules.agent == "oracle" else {}, known)
        for step in task.steps:
            filled(step.verifier.env, known)
            named = {each.service or MAIN for each in step.artifacts} | {
                each.service for each in step.verifier.collect
            }
            for name in named - {each.name for each in self._services[task.environment]}:
                raise TaskError(
                    f"task.toml collects from {name}, which is no service in environment/docker-compose.yaml"
                )
            if rules.agent == "oracle":
                check_script(step.solution / "solve.sh")
            elif rules.plan.agent and len(step.instruction.encode()) > _PROMPT_BYTES:
                raise TaskError(f"{step.folder}/instruction.md is over the limit of {_PROMPT_BYTES} bytes")
        return task

    def _choices(self) -> dict[str, str]:
        rules, plan = self.rules, self.rules.plan
        chosen = {
            "agent": [
                rules.agent,
                plan.agent and plan.agent.model_dump(include={"install", "prompt", "env", "files"}),
            ],
            "policy": [[each.digest for each in plan.policy.inputs], repr(plan.policy.flags)],
            "--auth or --base-url": repr(plan.policy.flags and plan.policy.flags.fitting),
            "--env": sorted(rules.variables.items()),
            "--backend": plan.settings.backend == backends.LOCAL,
            **{
                f"--{name}": getattr(rules, name)
                for name in ("hardened", "default_network", "timeout", "timeout_multiplier")
            },
            # A limit that was not given is the task's, even where that is the usual one.
            **{
                f"--{name}": name in plan.configuration.origins and getattr(plan.settings, name)
                for name in _SETTINGS_THAT_COUNT
            },
        }
        return {
            name.replace("_", "-"): names.digest(json.dumps(value, default=str))
            for name, value in chosen.items()
        }

    def _blank(self, name: str, attempt: int, choices: dict[str, str]) -> Result:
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
        return Result(
            task=name,
            attempt=attempt,
            agent=rules.agent,
            model=rules.plan.settings.model,
            inputs=inputs,
            choices=choices,
        )

    def _recipe(self, task: Task, environment: Environment) -> Recipe:
        agent = self.rules.plan.agent if environment is task.environment else None
        recipe = next(each.recipe for each in self._services[environment] if each.is_main)
        return (
            replace(recipe, steps=(recipes.BASICS, *recipes.agent_steps(agent)))
            if agent and agent.install
            else recipe
        )

    async def _images(self, needed: set[str]) -> dict[str, _Images | BuildError]:
        async def image_of(task: Task, environment: Environment) -> str:
            seconds = environment.config.build_timeout_sec * self.rules.timeout_multiplier
            with trio.move_on_after(seconds) as patience:
                for service in self._services[environment]:
                    try:
                        await builder.build(service.recipe)
                    except BuildError as error:
                        raise BuildError(f"the image {service.recipe.base}: {error}") from None
            if patience.cancelled_caught:
                raise BuildError(
                    f"the image of {environment.folder} was not ready within the task's {seconds:g} s"
                )
            return await builder.build(self._recipe(task, environment))

        async def build(name: str, task: Task) -> None:
            async with slots:
                try:
                    images[name] = {each: await image_of(task, each) for each in task.environments}
                except BuildError as error:
                    images[name] = error

        plan, tasks = (
            self.rules.plan,
            {name: task for name, task in self.tasks.items() if name in needed and isinstance(task, Task)},
        )
        images: dict[str, _Images | BuildError] = {
            name: dict.fromkeys(task.environments, "") for name, task in tasks.items()
        }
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
                if any(
                    isinstance(each.recipe.base, Path)
                    for task in tasks.values()
                    for one in task.environments
                    for each in self._services[one]
                ):
                    await builder.build(recipes.default(plan.settings))  # not on a task's clock
                async with trio.open_nursery() as nursery:
                    for name, task in tasks.items():
                        nursery.start_soon(build, name, task)
        return images
