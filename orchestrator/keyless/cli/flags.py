"""The options that describe a sandbox, and how they become a plan."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from keyless.sandbox.plan import Plan


def _option(panel: str, help_text: str, metavar: str | None, *names: str) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False)


PolicyFile = Annotated[
    Path | None, _option("Policy", "The policy file. None is found by itself.", "FILE", "-p", "--policy")
]
Use = Annotated[list[str] | None, _option("Policy", "Add a preset or another policy file.", "PRESET")]
Allow = Annotated[list[str] | None, _option("Policy", "Allow a host.", "HOST")]
Secret = Annotated[
    list[str] | None, _option("Policy", "Broker the variable NAME toward these hosts.", "NAME=HOST,...")
]
Mode = Annotated[str | None, _option("Policy", "allowlist (the default), public or none.", "MODE", "--mode")]
Image = Annotated[str | None, _option("Image", "Use this image as it is.", "IMAGE", "--image")]
Env = Annotated[list[str] | None, _option("Process", "Set a variable in the sandbox.", "K=V", "-e", "--env")]
Timeout = Annotated[
    str | None, _option("Process", "End the command after this long, with code 124.", "SECONDS")
]
Root = Annotated[
    bool | None, _option("Process", "Run as root, with five capabilities.", None, "--root/--no-root")
]
Cap = Annotated[list[str] | None, _option("Process", "Grant a capability.", "NAME")]
Memory = Annotated[str | None, _option("Limits", "Memory. Default: 4g.", "SIZE")]
Swap = Annotated[str | None, _option("Limits", "Swap; 0 for none. Default: as much as memory.", "SIZE")]
Cpus = Annotated[str | None, _option("Limits", "CPUs. Default: 2.", "N")]
Pids = Annotated[str | None, _option("Limits", "Processes and threads. Default: 1024.", "N")]
Audit = Annotated[Path | None, _option("Other", "Write the audit log to this new file.", "FILE")]
Quiet = Annotated[bool, _option("Other", "Print no progress and no summary.", None, "-q", "--quiet")]


def plan_from(given: Mapping[str, Any]) -> "Plan":
    """A plan from a command's parameters, by their names."""
    from keyless.sandbox.plan import Plan
    from keyless.settings import Settings, configure
    from keyless_policies.load import Flags, load_policy
    from keyless_policies.model import Setting

    flags = Flags(given["use"] or (), given["allow"] or (), given["secret"] or (), given["mode"])
    policy = load_policy(given["policy"], flags)
    options = {
        name: Setting(value, f"--{name.replace('_', '-')}")
        for name, value in given.items()
        if name in Settings.model_fields and value not in (None, [], ())
    }
    audit = given["audit"] and Path(given["audit"])
    return Plan(policy, configure(policy, options), audit, given.get("command") or ())
