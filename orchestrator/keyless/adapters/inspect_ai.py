"""An Inspect AI sandbox: `sandbox="keyless"`, or `sandbox=("keyless", "policy.yaml")`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

from inspect_ai.util import (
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

_CANNOT_EXECUTE = 126


class KeylessConfig(BaseModel):
    """A policy as a file or a mapping, and the options of `keyless.Sandbox`."""

    model_config = ConfigDict(frozen=True, extra="allow")
    policy: str | dict[str, Any] | None = None

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


@sandboxenv(name="keyless")
class KeylessEnvironment(SandboxEnvironment):
    def __init__(self, box: "keyless.AsyncSandbox") -> None:
        super().__init__()
        self.box = box

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return KeylessConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 16

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        options = config.model_dump() if isinstance(config, BaseModel) else {"policy": config}
        return {"default": cls(await keyless.AsyncSandbox(**{"quiet": True, **options}).start())}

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
                    user=user,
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
            await self.box.write_file(file, contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _lost_is_unavailable():
                content = await self.box.read_file(
                    file, user=user, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                )
        except keyless.FileTooLarge:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return content.decode() if text else content


@contextmanager
def _lost_is_unavailable() -> Iterator[None]:
    try:
        yield
    except keyless.SandboxLost as error:
        raise SandboxUnavailableError(str(error)) from error
