"""A Harbor environment: `harbor run --env keyless.adapters.harbor:Keyless`."""

import os
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.models.task.config import NetworkPolicy

from keyless.adapters.harbor_keys import Keys
from keyless.library import portal
from keyless.library.options import make_plan
from keyless.library.sandboxes import PlannedSandbox
from keyless.spec.errors import UsageError
from keyless.trials.config import MAIN, EnvironmentTable, Network
from keyless.trials.environment import Environment
from keyless.trials.phases import AGENT, with_network
from keyless.trials.stage import LOG_BYTES, Stage, in_shell, remove
from keyless.workspaces import private
from keyless_policies.model import Policy

type _Place = Path | str
type _User = str | int | None

_OPTIONS = ("use", "allow", "secret", "budget", "capture", "ask", "backend", "wire", "runtime", "pids")


class Keyless(BaseEnvironment):
    """Its options come by `--ek`: `policy`, `pass_env`, and those in _OPTIONS."""

    def __init__(self, *args: Any, policy: str | None = None, pass_env: str = "", **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
        self._plan = make_plan(policy, options, "--ek {}")
        self._box: PlannedSandbox | None = None
        super().__init__(*args, **kwargs)
        task_file = next(
            filter(Path.is_file, (each / "task.toml" for each in self.environment_dir.resolve().parents)),
            None,
        )
        self._keys = Keys(
            self._plan, pass_env.replace(",", " ").split(), task_file.read_text() if task_file else ""
        )
        if self._host_mounts or self.extra_docker_compose_paths:
            raise UsageError(
                "keyless takes no mounts and no extra Compose files from Harbor: put those in the task"
            )

    @staticmethod
    def type() -> str:
        return "keyless"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        lists = {
            name: True
            for name in EnvironmentCapabilities.model_fields
            if name.startswith("network_allowlist")
        }
        return EnvironmentCapabilities(
            disable_internet=True, dynamic_network_policy=True, docker_compose=True, **lists
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        config = self.task_env_config.model_dump(include={"docker_image", "storage_mb", "workdir"})
        table = EnvironmentTable(**config, cpus=self._effective_cpus, memory_mb=self._effective_memory_mb)
        self._environment = Environment(
            self.environment_dir.resolve(), table, not self._enable_environment_dir_upload
        )

    async def start(self, force_build: bool) -> None:
        self._keys.take_from(self._startup_env())
        env = self._keys.as_templates(self._startup_env())
        name = (
            "keyless-verifier-{}.jsonl".format(self.session_id.rpartition("__")[2])
            if "__verifier__" in self.session_id
            else "keyless.jsonl"
        )
        plan = replace(
            self._environment.plan(self._plan, env, {}),
            policy=self._policy(self.network_policy, with_all=True),
            environ=self._keys.values,
            audit=self.trial_paths.trial_dir.resolve() / name,
            command=["harbor", "run", self.environment_name],
            phase=AGENT,
        )
        self._box = box = await PlannedSandbox(plan, quiet=True).start()
        self._stage = Stage(box.live, False, private.closed_files(plan, plan.policy), [])
        await self._apply_network_policy(self.network_policy)
        await _on_our_loop(self._stage.prepare, self._environment)

    async def stop(self, delete: bool) -> None:
        if self._box:
            await self._box.close()

    async def stop_service(self, service: str) -> None:
        await _on_our_loop(self._stage.container_of(service).guest.signal_others, "SIGKILL")

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await _on_our_loop(self._stage.sandbox.set_policy, self._policy(network_policy), None)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: _User = None,
    ) -> ExecResult:
        return await self._run(
            None,
            command,
            cwd,
            self._merge_env(env) or {},
            timeout_sec,
            self._stage.user(self._resolve_user(user)),
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: _User = None,
    ) -> ExecResult:
        if service in (None, MAIN):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(
            service, command, cwd, env or {}, timeout_sec, None if user is None else str(user)
        )

    async def upload_file(self, source_path: _Place, target_path: str) -> None:
        target = PurePosixPath(self._stage.workdir, target_path)
        await self._offer_keys_in(
            Path(source_path).read_bytes() if Path(source_path).stat().st_size < 1024**2 else b""
        )
        await _on_our_loop(self._stage.put, Path(source_path), str(target.parent), target.name)

    async def upload_dir(self, source_dir: _Place, target_dir: str) -> None:
        await _on_our_loop(
            self._stage.put, Path(source_dir), str(PurePosixPath(self._stage.workdir, target_dir))
        )

    async def download_file(self, source_path: str, target_path: _Place) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: _Place) -> None:
        await self.service_download_file(source_dir, target_dir)

    async def service_download_dir(
        self, source_dir: str, target_dir: _Place, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)

    async def service_download_file(
        self, source_path: str, target_path: _Place, *, service: str | None = None
    ) -> None:
        """A file or a folder. Harbor expects it to replace what is there."""
        (target := Path(target_path)).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            await _on_our_loop(self._stage.fetch, source_path, Path(folder), target.name, service)
            _move_over(Path(folder, target.name), target)

    def _policy(self, network: NetworkPolicy, *, with_all: bool = False) -> Policy:
        table = Network(network_mode=network.network_mode.value, allowed_hosts=network.allowed_hosts)
        policy = with_network(self._plan.policy, table, str(self.environment_dir.parent / "task.toml"))
        return self._keys.added_to(policy, with_all=with_all)

    async def _offer_keys_in(self, text: bytes) -> None:
        if self._keys.offer(self._stage.sandbox.session.redactor.secrets_in([text])):
            await self._apply_network_policy(self.network_policy)

    async def _run(
        self,
        service: str | None,
        script: str,
        cwd: str | None,
        env: Mapping[str, str],
        timeout: int | None,
        user: str | None,
    ) -> ExecResult:
        assert self._box
        if self._keys.take_from(env):
            await _on_our_loop(
                self._stage.sandbox.set_policy, self._policy(self.network_policy, with_all=True), None
            )
            await self._apply_network_policy(self.network_policy)
        await self._offer_keys_in(os.fsencode("\n".join([script, *env.values()])))
        redact = self._stage.sandbox.session.redactor.text
        script, env = redact(script), {name: redact(text) for name, text in env.items()}
        self._keys.refuse_others(script, env, list(self._stage.sandbox.session.placeholders.values()))
        done = await self._box.exec(
            in_shell(script),
            timeout=timeout or None,
            cwd=cwd,
            env=env,
            user=user,
            service=service,
            max_output=LOG_BYTES,
        )
        if done.outcome == "timeout":
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        stdout, stderr = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        if tell := self._output_callback():
            await tell(stdout, "stdout")
            await tell(stderr, "stderr")
        return ExecResult(stdout=stdout or None, stderr=stderr or None, return_code=done.exit_code)


async def _on_our_loop[*Arguments](
    work: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments
) -> None:
    await portal.call_async(partial(work, *arguments))


def _move_over(source: Path, target: Path) -> None:
    """No link is followed."""
    if all(path.is_dir() and not path.is_symlink() for path in (target, source)):
        for each in source.iterdir():
            _move_over(each, target / each.name)
    else:
        remove(target)
        source.rename(target)
