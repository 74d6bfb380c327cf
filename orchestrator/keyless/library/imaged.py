"""Sandboxes that an evaluation describes, as Docker would run them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from keyless.spec.plan import Plan
from keyless.spec.service import Main
from keyless.spec.settings import Configuration

_DOCKERS_CAPABILITIES = [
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
_PIDS = 4096


def imaged(
    plan: Plan,
    main: Main,
    compose: Path | None,
    limits: Mapping[str, float | None],
    *,
    hardened: bool = False,
) -> Plan:
    """The user's own limits win over these."""
    origins = dict(plan.configuration.origins)
    asked = {**limits, "pids": None if hardened else _PIDS}
    changes: dict[str, object] = {
        name: value for name, value in asked.items() if value and name not in origins
    }
    changes |= {
        "root": not hardened,
        "cap": [] if hardened else _DOCKERS_CAPABILITIES,
        "compose": compose,
        "timeout": None,
        "personal": False,  # a score must not depend on whose machine it is
        "resume": False,
    }
    configuration = Configuration(
        plan.settings.model_copy(update=changes), origins | dict.fromkeys(("root", "cap"), "task=")
    )
    return replace(plan, configuration=configuration, main=main, as_image=not hardened, workdir="")
