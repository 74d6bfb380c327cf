"""Turns a caller's policy and keyword options into a plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from keyless.agents.definitions import BUILT_IN, load_agent
from keyless.spec.errors import UsageError
from keyless.spec.plan import Plan
from keyless.spec.settings import configure
from keyless_policies.load import load_policy, sandbox_section
from keyless_policies.model import Flags, Policy, Setting
from keyless_policies.yamlfile import read_file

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
    from_: str
    dockerfile: _Place
    install: _Texts
    agent: str
    copy: _Place
    copy_out: _Place
    mount: _Place | Sequence[_Place]
    hide: _Texts
    own: _Texts
    reveal: _Texts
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
    backend: str
    wire: str
    runtime: str
    audit: _Place
    state_dir: _Place
    log_size: int | str
    quiet: bool
    phase: str
    environ: Mapping[str, str]  # where secrets are read from, in place of the process's own variables


def as_policy(policy: PolicyLike, flags: Flags = Flags(), content: bytes | None = None) -> Policy:
    if isinstance(policy, Policy):
        if flags != Flags():
            raise UsageError("use, allow, secret and mode cannot be added to a policy that is already loaded")
        return policy
    return load_policy(Path(policy) if isinstance(policy, os.PathLike) else policy, flags, content)


def make_plan(
    policy: PolicyLike, options: Mapping[str, Any], spelling: str = "{}=", content: bytes | None = None
) -> Plan:
    """`spelling` is how an option's name is written in messages."""
    given = {name.rstrip("_"): value for name, value in options.items() if value not in (None, [], ())}

    def texts(name: str) -> tuple[str, ...]:
        value = given.pop(name, ())
        return (value,) if isinstance(value, str) else tuple(value)

    flags = Flags(texts("use"), texts("allow"), texts("secret"), given.pop("mode", None))
    audit, phase, environ = given.pop("audit", None), given.pop("phase", "main"), given.pop("environ", None)
    given.pop("quiet", None)
    is_flag = spelling.startswith("-")
    settings = {
        name: Setting(value, spelling.format(name.replace("_", "-") if is_flag else name))
        for name, value in given.items()
    }
    source = Path(policy) if isinstance(policy, os.PathLike) else policy
    # The agent brings rules of its own, so it must be known before the policy is loaded.
    if content is None and isinstance(source, str | Path):
        content = read_file(Path(source), str(source))  # once, as it may be a pipe
    section = source.sandbox if isinstance(source, Policy) else sandbox_section(source, content)
    configuration = configure(section, settings)
    agent = load_agent(configuration.settings.agent) if configuration.settings.agent else None
    if agent and not isinstance(policy, Policy):
        flags = replace(flags, use=(*flags.use, *agent.use))
    loaded = as_policy(policy, flags, content)
    if (
        agent and agent.source and agent.source.path.parent != BUILT_IN
    ):  # it brings rules, as a used file does
        loaded = replace(loaded, inputs=(*loaded.inputs, agent.source))
    audit = audit and Path(audit).absolute()
    return Plan(loaded, configuration, os.environ, audit, agent=agent, phase=phase.lower(), environ=environ)
