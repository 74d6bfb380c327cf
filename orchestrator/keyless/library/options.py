"""Turns a caller's policy and keyword options into a plan."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from keyless.errors import UsageError
from keyless.sandbox.plan import Plan
from keyless.settings import configure
from keyless_policies.load import Flags, load_policy
from keyless_policies.model import Policy, Setting

type PolicyLike = str | os.PathLike[str] | Mapping[str, object] | Policy | None
type _Place = str | os.PathLike[str]
type _Texts = str | Sequence[str]


class Options(TypedDict, total=False):
    """The options of `keyless run`, with underscores for hyphens."""

    use: _Texts
    allow: _Texts
    secret: _Texts
    mode: str
    image: str
    copy: _Place
    copy_out: _Place
    mount: _Place | Sequence[_Place]
    env: Mapping[str, str]
    setup: _Texts
    timeout: float | str
    idle_timeout: float | str
    root: bool
    cap: _Texts
    memory: int | str
    swap: int | str
    cpus: float
    pids: int
    disk: int | str
    audit: _Place
    state_dir: _Place
    quiet: bool
    phase: str
    environ: Mapping[str, str]  # where secrets are read from, in place of the process's own variables


def as_policy(policy: PolicyLike, flags: Flags = Flags()) -> Policy:
    if isinstance(policy, Policy):
        if flags != Flags():
            raise UsageError("use, allow, secret and mode cannot be added to a policy that is already loaded")
        return policy
    return load_policy(Path(policy) if isinstance(policy, os.PathLike) else policy, flags)


def make_plan(policy: PolicyLike, options: Mapping[str, Any], spelling: str = "{}=") -> Plan:
    """`spelling` is how an option's name is written in messages."""
    given = {name.rstrip("_"): value for name, value in options.items() if value not in (None, [], ())}

    def texts(name: str) -> tuple[str, ...]:
        value = given.pop(name, ())
        return (value,) if isinstance(value, str) else tuple(value)

    flags = Flags(texts("use"), texts("allow"), texts("secret"), given.pop("mode", None))
    loaded, audit = as_policy(policy, flags), given.pop("audit", None)
    phase, environ = given.pop("phase", "main").lower(), given.pop("environ", None)
    given.pop("quiet", None)
    is_flag = spelling.startswith("-")
    settings = {
        name: Setting(value, spelling.format(name.replace("_", "-") if is_flag else name))
        for name, value in given.items()
    }
    configuration = configure(loaded, settings)
    return Plan(
        loaded, configuration, audit and Path(audit).absolute(), flags=flags, phase=phase, environ=environ
    )
