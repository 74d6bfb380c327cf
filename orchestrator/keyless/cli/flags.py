"""The options that describe a sandbox, and how they become a plan."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from keyless.spec.plan import Plan
    from keyless.spec.settings import Settings
    from keyless_policies.editing import RuleData

_ONE, _MANY = str | None, list[str] | None


def option(kind: Any, panel: str, help_text: str, metavar: str | None, *names: str) -> Any:
    option = typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False)
    return Annotated[kind, option]


OPTIONS = {
    "policy": option(
        Path | None, "Policy", "The policy file. None is found by itself.", "FILE", "-p", "--policy"
    ),
    "use": option(_MANY, "Policy", "Add a preset or another policy file.", "PRESET"),
    "allow": option(_MANY, "Policy", "Allow a host.", "HOST"),
    "secret": option(_MANY, "Policy", "Broker the variable NAME toward these hosts.", "NAME=HOST,..."),
    "mode": option(_ONE, "Policy", "allowlist (the default), public or none.", "MODE", "--mode"),
    "ask": option(
        bool | None, "Policy", "Hold what no rule decides, until you answer.", None, "--ask/--no-ask"
    ),
    "capture": option(
        bool | None, "Policy", "Keep headers and bodies, for `log export`.", None, "--capture/--no-capture"
    ),
    "ask_timeout": option(_ONE, "Policy", "How long a request waits for that. Default: 120.", "SECONDS"),
    "budget": option(_ONE, "Policy", "What its model requests may cost in all.", "USD"),
    "image": option(_ONE, "Image", "Use this image as it is.", "IMAGE", "--image"),
    "from_": option(_ONE, "Image", "Add git and Node to this Debian or Ubuntu image.", "IMAGE", "--from"),
    "dockerfile": option(_ONE, "Image", "Build this Dockerfile, from its folder.", "FILE"),
    "install": option(_MANY, "Image", "Run a shell command as root when building.", "CMD"),
    "agent": option(
        _ONE, "Agent", "Install and set up claude-code, codex, gemini, opencode or your own.", "NAME"
    ),
    "model": option(_ONE, "Agent", "The model that it uses.", "NAME"),
    "resume": option(bool | None, "Agent", "Continue its last conversation.", None, "--resume/--no-resume"),
    "agent_arg": option(_MANY, "Agent", "Pass it a further argument.", "ARG"),
    "auth": option(_ONE, "Agent", "Its login. Default: the first that is set.", "NAME"),
    "base_url": option(_ONE, "Agent", "Where it reaches its model's API.", "URL"),
    "personal": option(
        bool | None,
        "Agent",
        "Copy in your instructions and settings for it.",
        None,
        "--personal/--no-personal",
    ),
    "publish": option(_MANY, "Network", "Open one of its ports on the host's loopback.", "[HOST_PORT:]PORT"),
    "host_port": option(_MANY, "Network", "Let localhost:PORT inside reach the host's.", "PORT"),
    "service": option(_MANY, "Network", "Start a companion, or pick one from --compose.", "NAME[=IMAGE]"),
    "compose": option(_ONE, "Network", "Start the services of a Compose file.", "FILE"),
    "copy": option(_ONE, "Files", "Copy a folder into /workspace.", "DIR"),
    "copy_out": option(_ONE, "Files", "Copy /workspace to a folder at the end.", "DIR"),
    "mount": option(_MANY, "Files", "Share a folder live, at /workspace by default.", "DIR[:TARGET][:ro]"),
    "hide": option(_MANY, "Files", "Do not share what matches, as in .gitignore.", "GLOB"),
    "own": option(_MANY, "Files", "Give the sandbox its own folder there.", "PATH"),
    "reveal": option(_MANY, "Files", "Share this as it is, with nothing masked.", "PATH"),
    "env": option(_MANY, "Process", "Set a variable in the sandbox.", "K=V", "-e", "--env"),
    "setup": option(_MANY, "Process", "Run a shell command first.", "CMD"),
    "timeout": option(_ONE, "Process", "End a command after this long, with code 124.", "SECONDS"),
    "root": option(bool | None, "Process", "Run as root, with five capabilities.", None, "--root/--no-root"),
    "cap": option(_MANY, "Process", "Grant a capability.", "NAME"),
    "memory": option(_ONE, "Limits", "Memory. Default: 4g.", "SIZE"),
    "swap": option(_ONE, "Limits", "Swap; 0 for none. Default: as much as memory.", "SIZE"),
    "cpus": option(_ONE, "Limits", "CPUs. Default: 2.", "N"),
    "pids": option(_ONE, "Limits", "Processes and threads. Default: 1024.", "N"),
    "disk": option(_ONE, "Limits", "How much it may write. Default: 20g.", "SIZE"),
    "audit": option(_ONE, "Other", "Write the audit log to this new file.", "FILE"),
    "backend": option(_ONE, "Other", "docker, podman or unsafe-local.", "NAME"),
    "wire": option(_ONE, "Other", "auto (the default), handover or relay.", "WIRE", "--wire"),
    "runtime": option(_ONE, "Other", "An OCI runtime that the engine knows.", "NAME"),
    "idle_timeout": option(_ONE, "Other", "Stop after this long without activity.", "SECONDS"),
    "quiet": option(bool | None, "Other", "Print no progress and no summary.", None, "-q", "--quiet"),
}

RULE_OPTIONS = {
    "method": option(_MANY, "Rule", "Only this method.", "METHOD", "--method"),
    "path": option(_MANY, "Rule", "Only this path.", "PATH", "--path"),
    "push": option(_MANY, "Rule", "Pushes may move this branch, and only those named.", "BRANCH"),
    "tool": option(_MANY, "Rule", "This MCP tool may be called, and only those named.", "NAME"),
    "protocol": option(_ONE, "Rule", "Not HTTP.", "tcp|tls"),
    "private": option(bool | None, "Rule", "It may be on a private network.", None, "--private"),
}


Backend = Annotated[str | None, typer.Option("--backend", metavar="NAME", help="docker or podman.")]


def settings_with(backend: str | None) -> "Settings":
    """For commands that have no sandbox, and so no plan."""
    from keyless.spec.settings import configure
    from keyless_policies.model import Setting

    return configure(flags={"backend": Setting(backend, "--backend")} if backend else {}).settings


def with_options[F: Callable[..., None]](
    names: Collection[str] | None = None, table: Mapping[str, Any] = OPTIONS
) -> Callable[[F], F]:
    """Gives a command that takes `**options` those of a table, or some of them."""

    def decorate(command: F) -> F:
        *own, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=table[name])
            for name in names or table
        ]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return command

    return decorate


def split(values: Iterable[str] | None) -> list[str]:
    """Names that may also be parted by commas."""
    return ",".join(values or ()).replace(",", " ").split()


def rule_from(host: str, options: Mapping[str, Any]) -> "RuleData":
    from keyless_policies.editing import rule_data

    fields = {key: options[key] for key in ("protocol", "private")} | {"push": split(options["push"])}
    methods = [each.upper() for each in options["method"] or ()]
    return rule_data(
        host.strip(), methods=methods, paths=options["path"], tools=split(options["tool"]), **fields
    )


def plan_from(options: Mapping[str, Any]) -> "Plan":
    from keyless.library.options import make_plan

    return make_plan(options.get("policy"), {**options, "policy": None}, spelling="--{}")
