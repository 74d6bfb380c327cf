"""The options of a sandbox, as flags, settings and a policy's `sandbox` section all spell them."""

import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from keyless_policies.values import (
    Dollars,
    Folded,
    HostPath,
    OneOrMany,
    Seconds,
    Section,
    Size,
    Trimmed,
    VariableName,
    names_a_file,
)

# Any other capability could add an interface, reach the host or its files, or lift a limit.
GRANTABLE_CAPABILITIES = frozenset(
    {
        "AUDIT_WRITE",
        "CHOWN",
        "DAC_OVERRIDE",
        "FOWNER",
        "FSETID",
        "IPC_LOCK",
        "IPC_OWNER",
        "KILL",
        "LEASE",
        "MKNOD",
        "NET_BIND_SERVICE",
        "NET_RAW",
        "SETFCAP",
        "SETGID",
        "SETPCAP",
        "SETUID",
        "SYS_CHROOT",
        "SYS_PTRACE",
    }
)
WORKSPACE = "/workspace"
FOLDER_KEY = "x-keyless-folder"
MIN_SIZE = 16 * 1024**2


def _capability(text: str) -> str:
    name = text.strip().upper().removeprefix("CAP_")
    if name not in GRANTABLE_CAPABILITIES:
        raise ValueError(
            f"{name} is unknown, or would let the sandbox out. "
            f"These can be granted: {', '.join(sorted(GRANTABLE_CAPABILITIES))}"
        )
    return name


type Capability = Annotated[str, AfterValidator(_capability)]


def _room(size: int) -> int:
    if 0 < size < MIN_SIZE:
        raise ValueError(f"{size} bytes is too little: give at least 16m, with its unit")
    return size


def _variables(value: object) -> object:
    value = [value] if isinstance(value, str) else value
    if isinstance(value, list | tuple):
        if not all(isinstance(item, str) and "=" in item for item in value):
            raise ValueError("write each variable as NAME=value; the host's own are never passed in")
        return dict(item.split("=", 1) for item in value)
    if isinstance(value, dict):
        return {name: str(text).lower() if isinstance(text, bool) else text for name, text in value.items()}
    return value


type Variables = Annotated[
    dict[VariableName, str], BeforeValidator(_variables, dict[str, str | float | bool] | list[str])
]


def _target(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} is not a path in the sandbox, ro or rw: write DIR[:/TARGET][:ro]")
    return "/" + posixpath.normpath(text).lstrip("/")


class Mount(Section):
    source: HostPath
    target: Annotated[str, AfterValidator(_target)] = WORKSPACE
    read_only: bool = False


def _mount(value: object) -> object:
    if not isinstance(value, str | Path):
        return value
    source, *rest = str(value).split(":")
    mode = rest.pop().strip().lower() if rest and rest[-1].strip().lower() in ("ro", "rw") else "rw"
    if len(rest) > 1:
        raise ValueError("write a mount as DIR[:/TARGET][:ro]")
    return {"source": source, "target": rest[0].strip() if rest else WORKSPACE, "read_only": mode == "ro"}


def _agent(text: str, info: ValidationInfo) -> str:
    return str((info.context or Path.cwd()) / Path(text).expanduser()) if names_a_file(text) else text.lower()


type Port = Annotated[int, Field(ge=1, le=65535)]


class Published(Section):
    port: Port
    host_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """0 is any that is free. Left out: the same as `port` if that is free."""


def _published(value: object) -> object:
    if not isinstance(value, str | int):
        return value
    if not (
        match := re.fullmatch(r"(?:(?:127\.0\.0\.1:)?(\d+):)?(\d+)(?:/tcp)?", str(value).replace(" ", ""))
    ):
        raise ValueError("write [HOST_PORT:]PORT. It is TCP, and opens only on the host's loopback")
    return {"host_port": match[1], "port": match[2]}


def _commas_too(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _one_port(value: object) -> object:
    if isinstance(value, str) and ":" in value:
        raise ValueError("give one port: it has the same number inside as on the host")
    return value


def _services(value: object, info: ValidationInfo) -> object:
    """Each is read when the sandbox starts, and must still know where its paths begin."""
    if not isinstance(value, dict):
        return {} if value is None else value
    folder = {FOLDER_KEY: str((info.context or Path.cwd()).resolve())}
    return {
        name: folder | (each if isinstance(each, dict) else {"image": each}) for name, each in value.items()
    }


def _base_url(text: str) -> str:
    if not re.fullmatch(r"(?i:https?)://[^/@?#\s]+(/[\w./~:-]*)?", text):
        raise ValueError("write a base URL as https://HOST[:PORT][/PATH], with no user, password or query")
    return text.rstrip("/")


type BaseUrl = Annotated[Trimmed, AfterValidator(_base_url)]


def _hyphens_too(schema: dict[str, Any]) -> None:
    schema["properties"] |= {name.replace("_", "-"): each for name, each in schema["properties"].items()}


class SandboxOptions(Section):
    model_config = ConfigDict(json_schema_extra=_hyphens_too)

    @model_validator(mode="before")
    @classmethod
    def _spelled_as_flags(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        fields = {str(key).replace("-", "_"): each for key, each in value.items()}
        if len(fields) < len(value):
            raise ValueError("one option is given twice, with a hyphen and with an underscore")
        return fields

    image: Trimmed | None = None
    """An image to use as it is, in place of the default."""
    base: Trimmed | None = Field(default=None, alias="from")
    """A Debian or Ubuntu image, to which the user, git and Node are added."""
    dockerfile: HostPath | None = None
    """A Dockerfile, or its folder."""
    install: OneOrMany[str] = []
    """Shell commands that run as root when the image is built."""
    agent: Annotated[Trimmed, AfterValidator(_agent)] | None = None
    """A coding agent to install and configure, by name or as a file."""
    model: Trimmed | None = None
    """The model that the agent uses."""
    agent_arg: OneOrMany[str] = []
    """Further arguments for the agent."""
    resume: bool = False
    """Continue the agent's last conversation."""
    auth: Annotated[str, Folded] | None = None
    """Which of the agent's logins to use. Defaults to the first that the host has set."""
    base_url: BaseUrl | None = None
    """Where the agent reaches its model's API."""
    personal: bool = True
    """Copy in your own instructions and settings for the agent."""
    publish: Annotated[
        OneOrMany[Annotated[Published, BeforeValidator(_published, str | int | Published)]],
        BeforeValidator(_commas_too),
    ] = []
    """Ports of the sandbox to open on the host's loopback, each as [HOST_PORT:]PORT."""
    host_port: Annotated[
        OneOrMany[Annotated[Port, BeforeValidator(_one_port)]], BeforeValidator(_commas_too)
    ] = []
    """Ports on the host's loopback that localhost:PORT reaches from inside."""
    service: OneOrMany[Trimmed] = []
    """Companions, each as NAME=IMAGE[,VARIABLE=VALUE...]. A name alone picks one from `compose`."""
    services: Annotated[
        dict[Trimmed, dict[str, Any]], BeforeValidator(_services, dict[str, str | dict[str, Any]] | None)
    ] = {}
    """Companions, as under `services` in a Compose file."""
    compose: HostPath | None = None
    """A Compose file, or its folder, whose services to start."""
    copy_in: HostPath | None = Field(default=None, alias="copy")
    """A folder to copy into /workspace, with real values replaced by placeholders."""
    copy_out: HostPath | None = None
    """A folder that /workspace is copied to at the end."""
    mount: OneOrMany[Annotated[Mount, BeforeValidator(_mount, str | Mount)]] = []
    """Folders to share live, each as DIR[:TARGET][:ro]."""
    hide: OneOrMany[Trimmed] = []
    """Patterns, as in .gitignore, of what is not shared."""
    own: OneOrMany[Trimmed] = []
    """Folders in a shared one, in whose place the sandbox gets its own."""
    reveal: OneOrMany[Trimmed] = []
    """Files and folders to share as they are, which would be masked or replaced."""
    setup: OneOrMany[str] = []
    """Shell commands to run in the sandbox at each start."""
    env: Variables = {}
    """Variables to set in the sandbox."""
    ask: bool = False
    """Hold a request that no rule allows or denies, until someone answers."""
    ask_timeout: Annotated[Seconds, Field(gt=0, le=86400)] = 120
    """Seconds after which a request with no answer is refused."""
    budget: Dollars | None = None
    """What all its model requests together may cost, in US dollars."""
    capture: bool = False
    """Keep the heads and bodies of its requests and responses, for `keyless log export`."""
    timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """Seconds after which the command is ended."""
    idle_timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """Seconds without activity after which the sandbox is stopped."""
    root: bool = False
    """Run as root, with CHOWN, DAC_OVERRIDE, FOWNER, SETUID and SETGID."""
    cap: OneOrMany[Capability] = []
    """Further capabilities to grant."""
    memory: Annotated[Size, Field(ge=0), AfterValidator(_room)] = 4 * 1024**3
    """The memory limit. 0 turns it off."""
    swap: Annotated[Size, Field(ge=0)] | None = None
    """Swap on top of the memory limit. Defaults to as much again; 0 for none."""
    cpus: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 2
    """The CPU limit, or all the host has if that is fewer. 0 turns it off."""
    pids: Annotated[int, Field(ge=0)] = 1024
    """The limit on processes and threads. 0 turns it off."""
    backend: Annotated[Literal["docker", "podman", "unsafe-local"], Folded] | None = None
    """Defaults to Docker, or to Podman where only that is installed."""
    wire: Annotated[Literal["auto", "handover", "relay"], Folded] = "auto"
    """How connections reach the gateway."""
    runtime: Trimmed | None = None
    """An OCI runtime that the engine knows."""
    disk: Annotated[Size, Field(ge=0), AfterValidator(_room)] | None = None
    """How much it may write. Defaults to 20g, or half of the free space if that is less. 0 turns it off."""
