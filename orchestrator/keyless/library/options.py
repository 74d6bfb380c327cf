"""Turns a caller's policy and keyword options into a plan."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from keyless.agents.definitions import BUILT_IN, load_agent
from keyless.agents.logins import SignedIn, sign_in
from keyless.spec.ask import Ask, OnAsk, Reply
from keyless.spec.errors import UsageError
from keyless.spec.plan import Plan
from keyless.spec.settings import Configuration, as_data, configure
from keyless_policies.load import first_look, load_policy
from keyless_policies.model import Flags, Policy, Setting
from keyless_policies.options import Published
from keyless_policies.values import names_a_file
from keyless_policies.yamlfile import read_file

type PolicyLike = str | os.PathLike[str] | Mapping[str, object] | Policy | None
type _Place = str | os.PathLike[str]
type _Texts = str | Sequence[str]
type _Ports = int | str | Sequence[int | str]

AGENT_OPTIONS = ("model", "agent_arg", "resume", "auth", "base_url")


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
    model: str
    agent_arg: _Texts
    resume: bool
    auth: str
    base_url: str
    personal: bool
    publish: _Ports
    host_port: _Ports
    service: _Texts
    services: Mapping[str, str | Mapping[str, Any]]
    compose: _Place
    copy: _Place
    copy_out: _Place
    mount: _Place | Sequence[_Place]
    hide: _Texts
    own: _Texts
    reveal: _Texts
    env: Mapping[str, str]
    setup: _Texts
    capture: bool
    ask: bool
    ask_timeout: float | str
    on_ask: Callable[[Ask], Reply | Awaitable[Reply]]
    budget: float | str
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
    flags, settings = _sorted_out(options, spelling)
    source = Path(policy) if isinstance(policy, os.PathLike) else policy
    # The agent brings rules of its own, so it must be known before the policy is loaded.
    if content is None and isinstance(source, str | Path):
        content = read_file(Path(source), str(source))  # once, as it may be a pipe
    section, secrets = (
        (source.sandbox, set(source.secrets)) if isinstance(source, Policy) else first_look(source, content)
    )
    configuration, environ = configure(section, settings), options.get("environ")
    secrets |= {flag.partition("=")[0].strip() for flag in flags.secrets}
    signed = _signed_in(configuration, settings, os.environ if environ is None else environ, secrets)
    if signed and not isinstance(policy, Policy):
        flags = replace(flags, use=(*flags.use, *signed.agent.use), fitting=signed.fitting)
    loaded, audit = as_policy(policy, flags, content), options.get("audit")
    plan = Plan(
        loaded,
        configuration,
        os.environ,
        Path(audit).absolute() if audit else None,
        given=normalised(policy, options, spelling),
        phase=(options.get("phase") or "main").lower(),
        environ=environ,
        on_ask=_on_our_loop(options["on_ask"]) if options.get("on_ask") else None,
    )
    return _with_agent(plan, signed) if signed else plan


def _on_our_loop(callback: Callable[[Ask], Reply | Awaitable[Reply]]) -> OnAsk:
    from keyless.library import (
        portal,  # it brings trio, which the commands that only read a policy do without
    )

    return portal.calling_back(callback)


def published(port: object, origin: str) -> Published:
    return Published.model_validate(as_data({"publish": Setting([port], origin)})["publish"][0])


def normalised(policy: PolicyLike, options: Mapping[str, Any], spelling: str) -> dict[str, Any]:
    """As data that means the same in any folder. A policy that is no lasting file is there as None."""
    flags, settings = _sorted_out(options, spelling)
    data = {name: value for name, value in as_data(settings).items() if name != "state_dir"}
    use = [os.path.abspath(os.path.expanduser(each)) if names_a_file(each) else each for each in flags.use]  # noqa: PTH100, PTH111
    rules = {"use": use, "allow": list(flags.allow), "secret": list(flags.secrets), "mode": flags.mode}
    data |= {name: value for name, value in rules.items() if value}
    if policy is not None:
        path = Path(os.path.abspath(policy)) if isinstance(policy, str | os.PathLike) else None  # noqa: PTH100
        data["policy"] = str(path) if path and path.is_file() and not path.is_relative_to("/dev") else None
    return data


def _sorted_out(options: Mapping[str, Any], spelling: str) -> tuple[Flags, dict[str, Setting]]:
    given = {
        name.rstrip("_"): value
        for name, value in options.items()
        if value not in (None, [], ()) and name not in ("audit", "phase", "environ", "quiet", "on_ask")
    }

    def texts(name: str) -> tuple[str, ...]:
        value = given.pop(name, ())
        return (value,) if isinstance(value, str) else tuple(value)

    flags = Flags(texts("use"), texts("allow"), texts("secret"), given.pop("mode", None))
    is_flag = spelling.startswith("-")
    return flags, {
        name: Setting(value, spelling.format(name.replace("_", "-") if is_flag else name))
        for name, value in given.items()
    }


def _signed_in(
    configuration: Configuration,
    given: Mapping[str, Setting],
    variables: Mapping[str, str],
    secrets: set[str],
) -> SignedIn | None:
    settings = configuration.settings
    if not settings.agent:
        for name in (name for name in AGENT_OPTIONS if name in given and getattr(settings, name)):
            raise UsageError(f"{given[name].origin} is for an agent: pass --agent too")
        return None
    return sign_in(load_agent(settings.agent), settings, variables, secrets)


def _with_agent(plan: Plan, signed: SignedIn) -> Plan:
    agent, policy, configuration = signed.agent, plan.policy, plan.configuration
    if agent.source and agent.source.path.parent != BUILT_IN:  # it brings rules, as a used file does
        policy = replace(policy, inputs=(*policy.inputs, agent.source))
    if signed.host_port and signed.host_port not in plan.settings.host_port:
        settings = plan.settings.model_copy(
            update={"host_port": [*plan.settings.host_port, signed.host_port]}
        )
        configuration = Configuration(settings, {"host_port": "the base URL", **configuration.origins})
    # What a file says is read again at each start, and what the shell says may be gone by then.
    lasting = {name: value for name, value in signed.lasting.items() if name not in configuration.origins}
    notes = [signed.note] * bool(signed.note)
    return replace(
        plan,
        policy=policy,
        configuration=configuration,
        agent=agent,
        notes=notes,
        given={**plan.given, **lasting},
        problem=signed.problem,
    )
