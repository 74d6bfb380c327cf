"""The shape of one service in a Compose file."""

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from keyless_policies.options import Capability
from keyless_policies.values import OneOrMany, Section, Size, Trimmed

_OUT = "it would undo the sandbox's confinement"
_ONE_NETWORK = "services share the sandbox's own network"
_REFUSED = {
    **dict.fromkeys(
        ("privileged", "pid", "ipc", "uts", "userns_mode", "cgroup", "cgroup_parent", "runtime"), _OUT
    ),
    **dict.fromkeys(
        ("devices", "device_cgroup_rules", "gpus", "use_api_socket", "security_opt", "sysctls"), _OUT
    ),
    **dict.fromkeys(
        ("volumes_from", "external_links", "provider", "credential_spec", "oom_kill_disable"), _OUT
    ),
    **dict.fromkeys(("dns", "dns_opt", "dns_search", "mac_address", "network_mode"), _ONE_NETWORK),
    **dict.fromkeys(
        ("post_start", "pre_stop", "models", "group_add", "storage_opt"), "keyless does not carry it out"
    ),
}
_HARMLESS = re.compile(
    r"false|private|shareable|bridge|default|service:.+|no-new-privileges([:=]true)?", re.IGNORECASE
)
# A service does the same without these, within the sandbox's limits.
_IGNORED = re.compile(
    r"x-.*|labels|label_file|annotations|logging|init|tty|stdin_open|stop_signal|stop_grace_period|pull_policy"
    r"|platform|shm_size|ulimits|read_only|cap_drop|attach|develop|domainname|mem_reservation|mem_swappiness"
    r"|memswap_limit|pids_limit|cpu_\w+|cpuset|blkio_config|oom_score_adj|isolation|extra_hosts|profiles"
)
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ns|us|ms|s|m|h)")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def as_mapping(value: Any) -> Any:
    """Of a list whose items are NAME or NAME=VALUE."""
    if not isinstance(value, list):
        return value or {}
    return {name: text if mark else None for name, mark, text in (str(each).partition("=") for each in value)}


def _seconds(value: object) -> object:
    if _DURATION.sub("", text := str(value).strip()) not in ("", "0"):
        raise ValueError("write a duration as in 500ms, 5s or 1m30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))


def _ports(value: Any) -> list[int]:
    """Those that the container itself listens on, by TCP. Of a range, the first few will do."""
    text = f"{value.get('target')}/{value.get('protocol', 'tcp')}" if isinstance(value, dict) else str(value)
    if not (match := re.fullmatch(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(\w+))?", text.strip())):
        raise ValueError("write a port as in 5432 or 5433:5432")
    return list(range(int(match[1]), int(match[2] or match[1]) + 1)[:10]) if match[3] in (None, "tcp") else []


def _volume(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    source, target, mode, *_ = [*value.split(":"), "", ""] if ":" in value else ["", value, ""]
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    return {"type": kind, "source": source, "target": target, "read_only": "ro" in mode.split(",")}


def _absolute(path: str) -> str:
    if (
        not path.startswith("/")
        or re.match(r"/+((proc|sys|dev|\.keyless)(/|$)|$)", path)
        or "/../" in f"{path}/"
    ):
        raise ValueError(f"{path!r} is no place to mount: give a whole path outside /proc, /sys and /dev")
    return path.rstrip("/")


def _alone(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


type _Duration = Annotated[float, BeforeValidator(_seconds)]
type _Words = Annotated[
    list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
]
type _Variables = Annotated[dict[str, str | None], BeforeValidator(as_mapping)]
type _Ports = OneOrMany[Annotated[list[int], BeforeValidator(_ports)]]


class _Lenient(Section):
    """What it does not name makes no difference here."""

    model_config = ConfigDict(extra="ignore")


class Healthcheck(_Lenient):
    test: str | list[str] | None = None
    disable: bool = False
    interval: _Duration = 30
    timeout: _Duration = 30
    start_period: _Duration = 0
    retries: Annotated[int, Field(ge=0, le=100_000)] = 3


class Build(Section):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: _Variables = {}
    target: str = ""

    @model_validator(mode="before")
    @classmethod
    def _without_hints(cls, value: Any) -> Any:
        hint = re.compile(r"x-.*|cache_from|cache_to|no_cache|pull|tags|labels|platforms|shm_size")
        return (
            {key: each for key, each in value.items() if not hint.fullmatch(key)}
            if isinstance(value, dict)
            else value
        )


class Volume(_Lenient):
    type: Literal["volume", "bind", "tmpfs"] = "volume"
    source: str = ""
    target: Annotated[str, AfterValidator(_absolute)]
    read_only: bool = False


class Granted(_Lenient):
    """A secret or a config."""

    source: str
    target: str = ""


class EnvFile(_Lenient):
    path: str
    required: bool = True


class Need(_Lenient):
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = (
        "service_started"
    )
    required: bool = True


class Network(Section):
    aliases: OneOrMany[Trimmed] = []
    priority: int = 0
    ipv4_address: str = ""
    ipv6_address: str = ""

    @model_validator(mode="after")
    def _has_no_address(self) -> "Network":
        if self.ipv4_address or self.ipv6_address:
            raise ValueError(
                f"`ipv4_address` and `ipv6_address` cannot work, as {_ONE_NETWORK}: use its name"
            )
        return self


class ServiceSection(Section):
    image: Trimmed = ""
    build: Annotated[Build, _alone("context")] | None = None
    entrypoint: _Words | None = None
    command: _Words | None = None
    environment: _Variables = {}
    env_file: OneOrMany[Annotated[EnvFile, _alone("path")]] = []
    user: Trimmed = ""
    working_dir: Trimmed = ""
    healthcheck: Healthcheck = Healthcheck()
    depends_on: Annotated[dict[str, Need], BeforeValidator(as_mapping)] = {}
    ports: _Ports = []
    expose: _Ports = []
    networks: Annotated[dict[str, Network], BeforeValidator(as_mapping)] = {}
    links: OneOrMany[Trimmed] = []
    hostname: Trimmed = ""
    container_name: Trimmed = ""
    volumes: OneOrMany[Annotated[Volume, BeforeValidator(_volume)]] = []
    tmpfs: OneOrMany[Annotated[str, AfterValidator(lambda text: _absolute(text.partition(":")[0]))]] = []
    configs: OneOrMany[Annotated[Granted, _alone("source")]] = []
    secrets: OneOrMany[Annotated[Granted, _alone("source")]] = []
    restart: Annotated[str, Field(pattern=r"^(no|false|always|unless-stopped|on-failure(:\d+)?)$")] = "no"
    cap_add: OneOrMany[Capability] = []
    mem_limit: Size = 0
    cpus: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0

    @model_validator(mode="before")
    @classmethod
    def _sifted(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        refused = [
            f"`{key}` is refused, as {_REFUSED[key]}"
            for key, each in value.items()
            if key in _REFUSED
            and not all(
                _HARMLESS.fullmatch(str(one))
                for one in (each if isinstance(each, list) else filter(None, [each]))
            )
        ]
        try:
            deploy = value.get("deploy") or {}
            limits, reserved = (
                (deploy.get("resources") or {}).get(key) or {} for key in ("limits", "reservations")
            )
            given = {"mem_limit": limits.get("memory"), "cpus": limits.get("cpus")}
            refused += [f"`devices` is refused, as {_OUT}"] * bool(reserved.get("devices"))
        except AttributeError:
            raise ValueError("`deploy` must hold `key: value` pairs") from None
        if {str(value.get("scale", 1)), str(deploy.get("replicas", 1))} != {"1"}:
            refused.append("`scale` and `replicas` can only be 1, as two would be on one port")
        if refused:
            raise ValueError(". ".join(refused))
        known = {*_REFUSED, "deploy", "scale"}
        kept = {key: each for key, each in value.items() if not (key in known or _IGNORED.fullmatch(key))}
        return {key: each for key, each in (given | kept).items() if each is not None}
