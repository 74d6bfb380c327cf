"""One attempt at one task, in one fresh container."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import trio

from keyless.host.progress import Activity, Progress
from keyless.sandbox.opening import open_sandbox
from keyless.spec.command import Exit
from keyless.spec.errors import SetupError, TaskError
from keyless.spec.furniture import HOME
from keyless.spec.plan import Plan
from keyless.spec.recipe import Recipe
from keyless.spec.settings import Configuration
from keyless.trials import rewards
from keyless.trials.phases import AGENT, SETUP, VERIFIER, Phases, filled
from keyless.trials.results import Result
from keyless.trials.stage import Stage, in_shell
from keyless.trials.task import Step, Task
from keyless.workspaces import private
from keyless_gateway import Summary, read_rows
from keyless_policies.errors import KeylessError

USUAL_CAPABILITIES = [
    "AUDIT_WRITE",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETPCAP",
    "SYS_CHROOT",
]
USUAL_PIDS = 4096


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


class _OutOfMemory(KeylessError):
    pass


@dataclass
class Trial:
    rules: Rules
    task: Task
    image: str
    folder: Path
    result: Result
    shown: Activity
    _steps: list[dict[str, Any]] = field(default_factory=list)

    async def run(self, progress: Progress) -> None:
        """Fills in the result."""
        result, started, limit = self.result, time.monotonic(), self.rules.timeout
        phases = Phases(self.rules.plan.policy, self.task, self.rules.default_network)
        try:
            with trio.move_on_after(limit or math.inf) as patience:
                async with open_sandbox(self._plan(phases), progress) as sandbox:
                    own = [*private.own_files(self.rules.plan), *private.source_files(phases.user)]
                    left_out = list(map(private.real, [self.rules.output, *own]))
                    stage = Stage(sandbox, self.rules.hardened, left_out)
                    stage.notes = result.notes
                    await self._run_steps(stage, phases)
            if patience.cancelled_caught:
                result.status, result.error = (
                    "timeout",
                    f"the trial was ended after its time-out of {limit:g} s",
                )
        except (KeylessError, OSError) as error:
            result.status, result.error = "error", str(error)
            result.cause = (
                "oom"
                if isinstance(error, _OutOfMemory)
                else "task"
                if isinstance(error, TaskError)
                else "sandbox"
            )
        result.seconds = round(time.monotonic() - started, 1)
        result.steps = self._steps if self.task.config.steps else []
        await trio.to_thread.run_sync(self._note_refusals, phases)

    def _plan(self, phases: Phases) -> Plan:
        plan, environment = self.rules.plan, self.task.config.environment
        asked: dict[str, object] = {
            "cpus": environment.cpus,
            "memory": environment.memory_mb and environment.memory_mb * 1024**2,
            "disk": environment.storage_mb and environment.storage_mb * 1024**2,
            "pids": None if self.rules.hardened else USUAL_PIDS,
        }
        origins = dict(plan.configuration.origins)
        changes = {name: value for name, value in asked.items() if value and name not in origins}
        changes |= {
            "root": not self.rules.hardened,
            "cap": [] if self.rules.hardened else USUAL_CAPABILITIES,
            "timeout": None,
            "personal": False,  # a score must not depend on whose machine it is
            "resume": False,
        }
        origins |= dict.fromkeys(("root", "cap"), "trial=")
        return replace(
            plan,
            policy=phases.policy(SETUP, self.task.steps[0]),
            configuration=Configuration(plan.settings.model_copy(update=changes), origins),
            audit=self.folder / "audit.jsonl",
            command=["keyless", "trial", self.result.task],
            recipe=Recipe(self.image),
            as_image=not self.rules.hardened,
            workdir=environment.workdir or "",
            phase=SETUP,
        )

    async def _run_steps(self, stage: Stage, phases: Phases) -> None:
        config, result = self.task.config, self.result
        await stage.prepare()
        if check := config.environment.healthcheck:
            self.shown.update("health check")
            await stage.wait_until_healthy(
                check, stage.user(config.agent.user), self._env(stage), self.folder / "setup.log"
            )
        timed_out = None
        for step in self.task.steps:
            record: dict[str, Any] = {"name": step.name, "rewards": None}
            self._steps.append(record)
            folder = self.folder / "steps" / step.name if step.name else self.folder
            await self._set_up(stage, phases, step, folder)
            acted = await self._act(stage, phases, step, folder)
            verified = await self._verify(stage, phases, step, folder)
            record |= {"agent_exit_code": acted.code, "verifier_exit_code": verified.code}
            if verified.outcome == "timeout":
                result.status, result.error = (
                    "timeout",
                    f"the verifier was ended after {step.verifier.timeout_sec:g} s",
                )
                return
            if acted.outcome == "timeout":
                timed_out = f"the agent was ended after {step.agent.timeout_sec:g} s"
            earned = record["rewards"] = self._rewards(folder, acted, verified)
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

    def _rewards(self, folder: Path, *endings: Exit) -> rewards.Rewards:
        """A score that follows a kill for memory says more about the limit than about the agent."""
        was_killed = any(ending.oom_kills for ending in endings)
        try:
            earned = rewards.read_rewards(folder / "verifier")
            if rewards.passes(earned) or not was_killed:
                return earned
        except TaskError:
            if not was_killed:
                raise
        raise _OutOfMemory("a process ran out of memory: raise the task's memory_mb, or pass --memory")

    async def _set_up(self, stage: Stage, phases: Phases, step: Step, folder: Path) -> None:
        if not step.name:
            return
        self.shown.update(f"{step.name}: set-up")
        await stage.sandbox.set_policy(phases.policy(SETUP, step), SETUP)
        user, log = stage.user(step.agent.user), folder / "setup.log"
        if len(self._steps) > 1:
            await stage.as_root("rm -rf /tests /task")
            for name in ("agent", "verifier", "artifacts"):
                await stage.renew(f"/logs/{name}")
        if (files := step.folder / "workdir").is_dir():
            await stage.upload(files, stage.workdir, writable=True)
        if (files / "setup.sh").exists():
            script = in_shell('exec "$0" ./setup.sh')
            if code := (
                await stage.run(
                    script, user, self._env(stage), self.task.config.environment.build_timeout_sec, log
                )
            ).code:
                raise SetupError(f"the setup.sh of the step {step.name} exited with {code}: see setup.log")
        if step.healthcheck:
            await stage.wait_until_healthy(step.healthcheck, user, self._env(stage), log)

    async def _act(self, stage: Stage, phases: Phases, step: Step, folder: Path) -> Exit:
        self.shown.update(f"{step.name or ''} agent")
        await stage.sandbox.set_policy(phases.policy(AGENT, step), AGENT)
        user, agent, ending = stage.user(step.agent.user), self.rules.plan.agent, Exit(0, "exited")
        timeout, log = step.agent.timeout_sec, folder / "agent.log"
        if self.rules.agent == "oracle":
            await stage.upload(step.folder / "solution", "/solution")
            ending = await stage.run(
                in_shell("/solution/solve.sh"),
                user,
                self._env(stage, self.task.config.solution.env),
                timeout,
                log,
            )
            await stage.as_root("rm -rf /solution")
        elif agent:
            settings = self.rules.plan.settings
            home = {"HOME": HOME} if stage.sandbox.image.name else {}
            if home and not self.rules.hardened:
                await stage.as_root('chown -R "$1" "$2"', user, HOME)
            ending = await stage.run(
                agent.command(step.instruction, settings.model, settings.agent_arg),
                user,
                {**self._env(stage), **home},
                timeout,
                log,
            )
        if ending.code and ending.outcome == "exited":
            self.result.notes.append(f"the agent exited with {ending.code}: see agent.log")
        if self.rules.hardened or phases.verifier_has_secrets:
            await stage.sandbox.container.end_processes()
        await stage.download("/logs/agent", folder / "agent")
        await stage.download("/logs/artifacts", folder / "artifacts")
        for artifact in step.artifacts:
            await stage.collect(artifact, folder / "artifacts")
        return ending

    async def _verify(self, stage: Stage, phases: Phases, step: Step, folder: Path) -> Exit:
        self.shown.update(f"{step.name or ''} verifier")
        await stage.sandbox.set_policy(phases.policy(VERIFIER, step), VERIFIER)
        await stage.renew("/logs/verifier")
        # A root agent can replace mv and rm, so we look for ourselves.
        await stage.download("/logs/verifier", folder, "verifier")
        if (
            (folder / "verifier").is_symlink()
            or not (folder / "verifier").is_dir()
            or any((folder / "verifier").iterdir())
        ):
            raise SetupError(
                "/logs/verifier could not be emptied before the verifier, so no reward in it can be believed"
            )
        await stage.as_root("rm -rf /tests /task")
        for tests in step.tests:
            await stage.upload(tests, "/tests")
        await stage.upload(self.task.folder, "/task", [*self.task.solutions(), self.task.folder / ".git"])
        user, env = stage.user(step.verifier.user), self._env(stage, step.verifier.env)
        ending = await stage.run(
            in_shell("/tests/test.sh"), user, env, step.verifier.timeout_sec, folder / "verifier.log"
        )
        await stage.download("/logs/verifier", folder / "verifier")
        return ending

    def _env(self, stage: Stage, more: Mapping[str, str] | None = None) -> dict[str, str]:
        placeholders = stage.sandbox.session.placeholders
        wanted = filled(
            {**self.task.config.environment.env, **(more or {})}, {**self.rules.variables, **placeholders}
        )
        return {**wanted, **self.rules.plan.settings.env}

    def _note_refusals(self, phases: Phases) -> None:
        if not (log := self.folder / "audit.jsonl").exists():
            return
        refused = Summary().add_all(read_rows(log)).refused
        self.result.refused = list(dict.fromkeys(host for (host, _), _ in refused.most_common(20)))
        is_silent = any(
            phases.network(phase, step).network_mode is None
            for step in self.task.steps
            for phase in (AGENT, VERIFIER)
        )
        if (
            is_silent
            and self.rules.default_network != "public"
            and any(reason == "not_allowed" for _, reason in refused)
        ):
            self.result.notes.append(
                f"the task names no network, so it had none, and was refused {self.result.refused[0]}. "
                "Harbor assumes `public`: for that, pass --default-network public"
            )
