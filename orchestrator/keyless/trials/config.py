"""The shape of task.toml."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from keyless_policies.hosts import HostPattern
from keyless_policies.values import Folded, parse_size

type NetworkMode = Annotated[Literal["no-network", "allowlist", "public"], Folded]
type Seconds = Annotated[float, Field(gt=0)]

MAIN = "main"  # the service that the agent runs in

_UNSUPPORTED = {
    "gpus": "GPUs",
    "gpu_types": "GPUs",
    "tpu": "TPUs",
}


class Table(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="after")
    def _only_what_we_can_do(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name in _UNSUPPORTED:
                raise ValueError(f"`{name}`: keyless does not support {_UNSUPPORTED[name]}")
        return self

    def unknown_keys(self) -> Iterator[str]:
        yield from (self.model_extra or {}).keys() - _UNSUPPORTED.keys()
        for name in type(self).model_fields:
            value = getattr(self, name)
            for each in value if isinstance(value, list) else [value]:
                yield from (
                    f"{name}.{key}" for key in (each.unknown_keys() if isinstance(each, Table) else ())
                )


def _host(text: str) -> str:
    text = text.strip().lower().rstrip(".")
    pattern = HostPattern.parse(text, default_ports=None)
    if pattern.ports or text.endswith(":*"):
        raise ValueError(f"{text!r}: write the host without a port")
    if pattern.spans_public_suffix():
        raise ValueError(f'{text!r} covers domains that anyone can register: use network_mode = "public"')
    return text


def _below(text: str) -> str:
    if ".." in PurePosixPath(text).parts or "\0" in text:
        raise ValueError(f"{text!r}: write the path without `..`")
    return text


class Network(Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: list[Annotated[str, AfterValidator(_host)]] | None = None

    @model_validator(mode="after")
    def _hosts_need_their_mode(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('`allowed_hosts` needs network_mode = "allowlist" in the same table')
        return self


class Healthcheck(Table):
    command: str
    interval_sec: Annotated[float, Field(ge=0)] = 5
    timeout_sec: Seconds = 30
    start_period_sec: float = 0
    start_interval_sec: Annotated[float, Field(ge=0)] = 5
    retries: int = 3


class McpServer(Table):
    name: str
    transport: Annotated[
        Literal["stdio", "sse", "streamable-http"],
        BeforeValidator(lambda name: "streamable-http" if name == "http" else name),
    ] = "sse"
    url: str | None = None
    command: str | None = None
    args: list[str] = []
    headers: dict[str, str] = {}

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if not getattr(self, key := "command" if self.transport == "stdio" else "url"):
            raise ValueError(f"the transport {self.transport} needs `{key}`")
        return self


class Hook(Table):
    command: str
    service: str = MAIN
    timeout_sec: Seconds = 60
    user: str | int | None = None


class EnvironmentTable(Network):
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    os: Annotated[str, Folded] = "linux"
    cpus: Annotated[float, Field(gt=0)] | None = None
    memory_mb: Annotated[int, Field(ge=16)] | None = None
    storage_mb: Annotated[int, Field(ge=16)] | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    healthcheck: Healthcheck | None = None
    mcp_servers: list[McpServer] = []
    skills_dir: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _older_names(cls, data: Any) -> Any:
        data = dict(data) if isinstance(data, dict) else data
        for name in ("memory", "storage") if isinstance(data, dict) else ():
            if name in data:
                if not (isinstance(text := data.pop(name), str) and re.search(r"[kmg]", text.lower())):
                    raise ValueError(f"`{name}` needs a unit: write {name}_mb = 2048")
                megabytes = int(str(parse_size(text))) // 1024**2
                if data.setdefault(f"{name}_mb", megabytes) != megabytes:
                    raise ValueError(f"`{name}` and `{name}_mb` disagree: keep `{name}_mb`")
        if isinstance(data, dict) and (allowed := data.pop("allow_internet", None)) is not None:
            if not isinstance(allowed, bool):
                raise ValueError("`allow_internet` is true or false, with no quotes")
            data.setdefault("network_mode", "public" if allowed else "no-network")
        return data

    @field_validator("os")
    @classmethod
    def _linux(cls, name: str) -> str:
        if name != "linux":
            raise ValueError(f"keyless does not support {name.title()} tasks")
        return name


class AgentTable(Network):
    timeout_sec: Seconds | None = None
    user: str | int | None = None


class Verifier(Network):
    timeout_sec: Seconds = 600
    user: str | int | None = None
    env: dict[str, str] = {}
    environment_mode: Annotated[Literal["shared", "separate"], Folded] | None = None
    environment: EnvironmentTable | None = None
    collect: list[Hook] = []

    @model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('`environment` does not go with environment_mode = "shared"')
        return self

    @property
    def is_separate(self) -> bool | None:
        """None if it does not say."""
        return (
            self.environment_mode == "separate" if self.environment_mode else bool(self.environment) or None
        )


class Solution(Table):
    env: dict[str, str] = {}


class Artifact(Table):
    source: Annotated[str, AfterValidator(_below)]
    destination: Annotated[str, AfterValidator(_below)] | None = None
    exclude: list[str] = []
    service: str | None = None


type Artifacts = list[
    Annotated[Artifact, BeforeValidator(lambda each: {"source": each} if isinstance(each, str) else each)]
]


def _step_name(text: str) -> str:
    if not text.strip(". ") or not text.isprintable() or re.search(r"[/\\]|^(\.git|__pycache__)$", text):
        raise ValueError(f"{text!r} cannot be the name of a folder under steps/")
    return text


class StepTable(Table):
    name: Annotated[str, AfterValidator(_step_name)]
    agent: AgentTable = AgentTable()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: Artifacts = []


class TaskConfig(Table):
    schema_version: str | None = None
    version: str | None = None
    source: str | None = None
    task: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    environment: EnvironmentTable = EnvironmentTable()
    agent: AgentTable = AgentTable()
    verifier: Verifier = Verifier()
    solution: Solution = Solution()
    steps: list[StepTable] = []
    multi_step_reward_strategy: Annotated[Literal["mean", "final"], Folded] = "mean"
    artifacts: Artifacts = []

    @field_validator("steps")
    @classmethod
    def _each_its_own(cls, steps: list[StepTable]) -> list[StepTable]:
        if len({step.name.casefold() for step in steps}) < len(steps):
            raise ValueError("two steps have the same name")
        return steps
