"""One attempt at one task, in one fresh container."""

import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import trio

from keyless.host.progress import Activity, Progress
from keyless.sandbox.opening import open_sandbox
from keyless.spec.command import Exit
from keyless.spec.errors import ExecError, SandboxLost, SetupError, TaskError
from keyless.spec.furniture import HOME
from keyless.spec.plan import Plan
from keyless.spec.recipe import Recipe
from keyless.trials import rewards
from keyless.trials.config import MAIN
from keyless.trials.environment import Environment
from keyless.trials.equipping import equipped
from keyless.trials.phases import AGENT, SETUP, VERIFIER, Phases, filled
from keyless.trials.results import Result
from keyless.trials.stage import Stage, in_shell
from keyless.trials.task import Step, Task
from keyless.trials.traffic import Traffic
from keyless.trials.verifying import Tampered, Verification
from keyless.workspaces import private
from keyless_policies.errors import KeylessError


@dataclass(frozen=True)
class Rules:
    """What the user has chosen for every trial of a run."""

    plan: Plan
    agent: str  # oracle, nop, or the name of the plan's agent
    hardened: bool
    default_network: str
    variables: Mapping[str, str]  # those that tasks may ask for
    timeout: float | None
    output: Path
    timeout_multiplier: float = 1

    def plan_for(self, task: Task, environment: Environment) -> Plan:
        """Raises TaskError."""
        secrets = {
            name: f"${{{name}}}" for each in self.plan.policy.secrets.values() for name in each.variables
        }
        env, agent = filled(environment.config.env, {**self.variables, **secrets}), self.plan.agent
        plan = environment.plan(self.plan, env, self.variables, hardened=self.hardened)
        return replace(
            plan,
            agent=equipped(agent, environment.config) if agent and environment is task.environment else None,
        )


class _Wrecked(KeylessError):
    """The agent left its container unfit to be verified."""


class _OutOfMemory(KeylessError):
    pass


@dataclass
class Trial:
    rules: Rules
    task: Task
    images: Mapping[Environment, str]
    folder: Path
    result: Result
    shown: Activity
    progress: Progress
    _steps: list[dict[str, Any]] = field(default_factory=list)
    _is_acting: bool = False
    _verifier_had_company: bool = False

    async def run(self) -> None:
        """Fills in the result."""
        result, started, limit = self.result, time.monotonic(), self.rules.timeout
        phases = Phases(self.rules.plan.policy, self.task.environment, self.rules.default_network)
        try:
            with trio.move_on_after(limit or math.inf) as patience:
                async with self._opened(phases, self.task.steps[0], self.folder / "audit.jsonl") as stage:
                    await self._run_steps(stage, phases)
            if patience.cancelled_caught:
                result.status, result.error = (
                    "timeout",
                    f"the trial was ended after its time-out of {limit:g} s",
                )
        except Tampered as error:
            result.status, result.error = "tampered", str(error)
        except (KeylessError, OSError) as error:
            result.status, result.error = "error", str(error)
            result.cause = (
                "oom"
                if isinstance(error, _OutOfMemory)
                else "task"
                if isinstance(error, TaskError)
                else "sandbox"
            )
            if isinstance(error, _Wrecked) or (
                self._is_acting and isinstance(error, SandboxLost) and "disk" in str(error)
            ):
                result.status, result.cause = "fail", None
        if result.rewards and (result.status == "timeout" or not self._steps[-1]["rewards"]):
            self._count_unfinished_steps()
        result.seconds = round(time.monotonic() - started, 1)
        result.steps = self._steps if self.task.config.steps else []
        await trio.to_thread.run_sync(self._weigh_traffic, phases)
        if result.status in ("error", "tampered"):
            result.rewards = None

    def _count_unfinished_steps(self) -> None:
        earned = [each["rewards"] for each in self._steps if each["rewards"]]
        earned += [{}] * (len(self.task.steps) - len(earned))
        self.result.rewards = rewards.combined(earned, self.task.config.multi_step_reward_strategy) or None

    @asynccontextmanager
    async def _opened(self, phases: Phases, step: Step, audit: Path) -> AsyncIterator[Stage]:
        rules, environment = self.rules, phases.environment
        plan = replace(
            rules.plan_for(self.task, environment),
            policy=phases.policy(SETUP, step),
            audit=audit,
            command=["keyless", "trial", self.result.task],
            recipe=Recipe(self.images[environment]),
            phase=SETUP,
        )
        async with open_sandbox(plan, self.progress) as sandbox:
            closed = [private.real(rules.output), *private.closed_files(rules.plan, phases.user)]
            stage = Stage(sandbox, rules.hardened, closed, self.result.notes)
            await stage.prepare(environment)
            yield stage

    async def _run_steps(self, stage: Stage, phases: Phases) -> None:
        config, result = self.task.config, self.result
        if check := config.environment.healthcheck:
            self.shown.update("health check")
            await stage.wait_until_healthy(
                check, stage.user(config.agent.user), self._env(stage), self.folder / "setup.log"
            )
        for step in self.task.steps:
            await stage.note_home(stage.user(step.verifier.user))
        timed_out = None
        for step in self.task.steps:
            record: dict[str, Any] = {"name": step.name, "rewards": None}
            self._steps.append(record)
            folder = self._step_folder(step.name)
            await self._set_up(stage, phases, step, folder)
            acted = await self._act(stage, phases, step, folder)
            await self._collect(stage, phases, step, folder)
            verified = await self._verify(stage, phases, step, folder)
            record |= {"agent_exit_code": acted.code, "verifier_exit_code": verified.code}
            if verified.outcome == "timeout":
                result.status = "timeout"
                result.error = f"the verifier was ended after {self._scaled(step.verifier.timeout_sec):g} s"
                return
            if acted.outcome == "timeout":
                timed_out = f"the agent was ended after {self._scaled(step.agent.timeout_sec):g} s"
            earned = record["rewards"] = self._rewards(step, folder, verified)
            result.rewards = rewards.combined(
                [each["rewards"] for each in self._steps], config.multi_step_reward_strategy
            )
            if missed := [
                name for name, least in step.min_reward.items() if earned.get(name, -math.inf) < least
            ]:
                result.notes.append(
                    f"the step {step.name} missed its min_reward for {', '.join(missed)}, which ended the trial"
                )
                break
        is_whole = len(self._steps) == len(self.task.steps) and not missed
        result.status = (
            "timeout"
            if timed_out
            else "pass"
            if is_whole and rewards.passes(result.rewards or {})
            else "fail"
        )
        result.error = timed_out
        for name, service in stage.sandbox.services.items():
            if service.code and not service.service.is_main:
                result.notes.append(f"the service {name} exited with {service.code}: see {service.log}")
        if result.status == "fail" and stage.unseen:
            result.notes.append(
                f"the verifier has a home of its own, so ~ did not lead it to {', '.join(stage.unseen[:3])}"
            )

    def _rewards(self, step: Step, folder: Path, verified: Exit) -> rewards.Rewards:
        if verified.oom_kills:
            self.result.notes.append("a process ran out of memory while the verifier ran")
        try:
            return rewards.read_rewards(folder / "verifier")
        except TaskError:
            if not verified.oom_kills:
                raise
        if not step.verifier_environment:  # it may well have run the agent's code
            return {"reward": 0}
        raise _OutOfMemory("the verifier ran out of memory: raise the task's memory_mb, or pass --memory")

    async def _set_up(self, stage: Stage, phases: Phases, step: Step, folder: Path) -> None:
        if not step.name:
            return
        self.shown.update(f"{step.name}: set-up")
        await stage.sandbox.set_policy(phases.policy(SETUP, step), SETUP)
        user, log = stage.user(step.agent.user), folder / "setup.log"
        if len(self._steps) > 1:
            for name in ("/tests", "/task"):
                await stage.clear(name)
            for name in ("agent", "verifier", "artifacts"):
                await stage.renew(f"/logs/{name}")
        if (files := step.folder / "workdir").is_dir():
            await stage.upload(files, stage.workdir, writable=True)
        if (files / "setup.sh").exists():
            script, seconds = (
                in_shell('exec "$0" ./setup.sh'),
                self._scaled(self.task.config.environment.build_timeout_sec),
            )
            if code := (await stage.run(script, user, self._env(stage), seconds, log)).code:
                raise SetupError(f"the setup.sh of the step {step.name} exited with {code}: see setup.log")
        if step.healthcheck:
            await stage.wait_until_healthy(step.healthcheck, user, self._env(stage), log)

    async def _act(self, stage: Stage, phases: Phases, step: Step, folder: Path) -> Exit:
        self.shown.update(f"{step.name or ''} agent")
        await stage.sandbox.set_policy(phases.policy(AGENT, step), AGENT)
        user, agent, ending = stage.user(step.agent.user), self.rules.plan.agent, Exit(0, "exited")
        timeout, log, self._is_acting = self._scaled(step.agent.timeout_sec), folder / "agent.log", True
        if self.rules.agent == "oracle":
            await stage.upload(step.solution, "/solution", self.task.ignored)
            env = {"DEBIAN_FRONTEND": "noninteractive", **self._env(stage, self.task.config.solution.env)}
            ending = await stage.run(in_shell("/solution/solve.sh"), user, env, timeout, log)
            with suppress(SetupError, ExecError):  # it is for the verifier to find the container wrecked
                await stage.as_root("rm -rf /solution")
        elif agent:
            settings, skills = self.rules.plan.settings, self.task.config.environment.skills_dir
            env = {**self._env(stage), **({"HOME": HOME} if stage.sandbox.image.name else {})}
            if stage.sandbox.image.name and not self.rules.hardened:
                await stage.as_root('chown -R "$1" "$2"', user, HOME)
            script = [
                "/bin/sh",
                "-ec",
                'mkdir -p "$HOME/$1"; cp -R "$0"/. "$HOME/$1"',
                skills or "",
                agent.skills,
            ]
            if skills and (await stage.run(script, user, env, 300, log)).code:
                raise TaskError(f"its skills_dir, {skills}, could not be copied: see agent.log")
            ending = await stage.run(
                agent.command(step.instruction, settings.model, settings.agent_arg), user, env, timeout, log
            )
        self._is_acting = False
        if ending.oom_kills or ending.why:
            self.result.notes.append(
                ending.why or "the agent, or a process that it started, ran out of memory"
            )
        elif ending.code and ending.outcome == "exited":
            self.result.notes.append(f"the agent exited with {ending.code}: see agent.log")
        return ending

    async def _collect(self, stage: Stage, phases: Phases, step: Step, folder: Path) -> None:
        """The services' part comes last, so that a verifier of its own can have it with the agent gone."""
        agent, container = self.rules.plan.agent, stage.sandbox.container
        if is_cleared := self.rules.hardened or (
            phases.verifier_has_secrets and not step.verifier_environment
        ):
            await container.end_processes()
            if stage.sandbox.image.entrypoint:
                self.result.notes.append(
                    "what the image's ENTRYPOINT started was ended, with the agent's processes"
                )
        for is_main in (True, False):
            for hook in (each for each in step.verifier.collect if (each.service == MAIN) == is_main):
                await stage.run_hook(hook, self._env(stage) if is_main else {}, folder / "collect.log")
            if is_main and is_cleared and step.verifier.collect:
                await container.end_processes()
            if is_main:
                await stage.download("/logs/agent", folder / "agent")
                await stage.download("/logs/artifacts", folder / "artifacts")
                for place in agent.conversations if agent else ():
                    await stage.download(f"{HOME}/{place}", folder / "trajectory")
            for artifact in (each for each in step.artifacts if ((each.service or MAIN) == MAIN) == is_main):
                await stage.collect(artifact, folder / "artifacts")
            if is_main and step.verifier_environment and step is self.task.steps[-1]:
                await container.guest.signal_others("SIGKILL")

    async def _verify(self, stage: Stage, phases: Phases, step: Step, folder: Path) -> Exit:
        async def verify_in(stage: Stage, phases: Phases) -> Exit:
            await stage.sandbox.set_policy(phases.policy(VERIFIER, step), VERIFIER)
            verification, env = (
                Verification(stage, self.task, step, folder),
                self._env(stage, step.verifier.env, phases.environment),
            )
            try:
                return await verification.run(
                    env, self._scaled(step.verifier.timeout_sec), is_last=step is self.task.steps[-1]
                )
            finally:
                self._verifier_had_company |= verification.had_company

        self.shown.update(f"{step.name or ''} verifier")
        if not step.verifier_environment:
            try:
                return await verify_in(stage, phases)
            except (SetupError, ExecError) as error:
                if not stage.could_run(stage.user(step.verifier.user)):
                    raise
                raise _Wrecked(f"after the agent, {error}") from None
        await stage.sandbox.set_policy(phases.policy(SETUP, step), SETUP)
        phases = replace(phases, environment=step.verifier_environment)
        async with self._opened(phases, step, folder / "verifier-audit.jsonl") as apart:
            await apart.put_artifacts(
                step.artifacts, folder / "artifacts", stage.workdir, apart.user(step.verifier.user)
            )
            return await verify_in(apart, phases)

    def _scaled(self, seconds: float | None) -> float:
        return (seconds or math.inf) * self.rules.timeout_multiplier

    def _env(
        self, stage: Stage, more: Mapping[str, str] | None = None, environment: Environment | None = None
    ) -> dict[str, str]:
        wanted = {**(environment or self.task.environment).config.env, **(more or {})}
        return {
            **filled(wanted, {**self.rules.variables, **stage.sandbox.session.placeholders}),
            **self.rules.plan.settings.env,
        }

    def _weigh_traffic(self, phases: Phases) -> None:
        result, traffic = self.result, Traffic.of(self.folder)
        refused, used = traffic.everything.refused, traffic.agents.as_data(0)["totals"]
        result.refused = list(dict.fromkeys(host for (host, _), _ in refused.most_common(20)))
        if models := traffic.agents.tables["models"]:
            result.model = result.model or max(models, key=lambda name: models[name].output_tokens)[0]
            result.tokens = {way: used[f"{way}_tokens"] for way in ("input", "output")}
            result.cost_usd = None if used["unpriced"] else used["cost_usd"]
        names_none = any(
            phases.network(phase, step).network_mode is None
            for step in self.task.steps
            for phase in (AGENT, VERIFIER)
        )
        if (
            names_none
            and self.rules.default_network != "public"
            and any(reason == "not_allowed" for _, reason in refused)
        ):
            result.notes.append(
                f"the task names no network, so it had none, and was refused {result.refused[0]}. "
                "Harbor assumes `public`: for that, pass --default-network public"
            )
        if result.status in ("pass", "tampered") or rewards.passes(result.rewards or {"reward": 0}):
            return
        if why := traffic.why_the_model_failed(self._agents_last_words()):
            result.status, result.cause, result.error = "error", "model", why
        # A process that the agent left could get itself refused, so that its failure would not count.
        elif not self._verifier_had_company and (why := traffic.why_the_verifier_failed()):
            result.status, result.cause, result.error = "error", "network", why

    def _step_folder(self, name: str | None) -> Path:
        return self.folder / "steps" / name if name else self.folder

    def _agents_last_words(self) -> bytes:
        name = self._steps[-1]["name"] if self._steps else None
        with (
            suppress(OSError),
            (self._step_folder(name) / "agent.log").open("rb") as file,
        ):
            file.seek(max(file.seek(0, 2) - 2000, 0))
            return file.read()
        return b""
