"""An Inspect AI sandbox: `sandbox="keyless"`, or with a Dockerfile, a Compose file or a policy."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

import keyless
from keyless.adapters.inspect_files import IMAGE_FILES, POLICY, names_an_image, plan_of
from keyless.library import portal
from keyless.library.sandboxes import PlannedSandbox

_CANNOT_EXECUTE = 126


class KeylessConfig(BaseModel):
    """A policy as a file or a mapping, a Dockerfile or Compose file, and the options of `keyless.Sandbox`."""

    model_config = ConfigDict(frozen=True, extra="allow")
    policy: str | dict[str, Any] | None = None
    file: str | None = None

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


@sandboxenv(name="keyless")
class KeylessEnvironment(SandboxEnvironment):
    def __init__(self, box: PlannedSandbox, service: str | None = None) -> None:
        super().__init__()
        self.box = box
        self._service = service
        self._user = None if service else box.live.usual_user

    @classmethod
    def config_files(cls) -> list[str]:
        return [*IMAGE_FILES, POLICY]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return (
            ComposeConfig(**config)
            if "services" in config and "policy" not in config
            else KeylessConfig(**config)
        )

    @classmethod
    def default_concurrency(cls) -> int:
        return 16

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        plan = await anyio.to_thread.run_sync(plan_of, config, metadata)
        if not names_an_image(plan):
            _say_once(
                f"{task_name} runs in keyless's default image, as its sandbox names no Dockerfile or Compose file"
            )
        if plan.main and not isinstance(config, KeylessConfig):
            policy = (
                f"the policy {plan.policy.path}" if plan.policy.path else f"no {POLICY}, and so no network"
            )
            _say_once(f"{task_name} has {policy}")
        box = await PlannedSandbox(plan, quiet=getattr(config, "quiet", True)).start()
        services = {name: each.service.is_main for name, each in box.live.services.items()}
        main = next((name for name, is_main in services.items() if is_main), "default")
        return {main: cls(box), **{name: cls(box, name) for name in services if name != main}}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(KeylessEnvironment).box.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limits = SandboxEnvironmentLimits
        try:
            with _lost_is_unavailable():
                result = await self.box.exec(
                    cmd,
                    input=input,
                    cwd=cwd,
                    env=env,
                    user=user or self._user,
                    service=self._service,
                    timeout=timeout or None,
                    max_output=limits.MAX_EXEC_OUTPUT_SIZE,
                )
        except keyless.ExecError as error:
            return ExecResult(False, _CANNOT_EXECUTE, "", str(error))
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        if result.outcome == "timeout":
            raise SandboxTimeoutError(
                f"the command timed out after {timeout} s", stdout + stderr, reason="command"
            )
        if result.truncated:
            raise OutputLimitExceededError(limits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if (
            result.exit_code == _CANNOT_EXECUTE
            and stderr.startswith("keyless: ")
            and "Permission denied" in stderr
        ):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        if result.outcome == "oom":
            stderr += "\nThe command ran out of memory."
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _lost_is_unavailable():
            content = contents.encode() if isinstance(contents, str) else contents
            await portal.call_async(
                partial(self.box.live.write_file, file, content, user or self._user, self._service)
            )

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _lost_is_unavailable():
                limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                content = await portal.call_async(
                    partial(self.box.live.read_file, file, user or self._user, limit, self._service)
                )
        except keyless.FileTooLarge:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return content.decode() if text else content


@cache
def _say_once(line: str) -> None:
    logging.getLogger(__name__).warning("keyless: %s", line)


@contextmanager
def _lost_is_unavailable() -> Iterator[None]:
    try:
        yield
    except keyless.SandboxLost as error:
        raise SandboxUnavailableError(str(error)) from error
