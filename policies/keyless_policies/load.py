"""Builds one policy from a file, the files that it uses, and flags. It reads no secret and runs nothing."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from keyless_policies import yamlfile
from keyless_policies.building import (
    Part,
    authorities_of,
    options_of,
    registries_of,
    rules_of,
    secrets_of,
    tests_of,
    upstream_of,
)
from keyless_policies.coverage import check_bindings
from keyless_policies.errors import PolicyError
from keyless_policies.model import (
    Flags,
    Input,
    Policy,
    Rule,
    Setting,
)
from keyless_policies.presets import PRESETS, fitted, read_preset
from keyless_policies.schema import (
    PolicyDocument,
)
from keyless_policies.values import names_a_file

MAX_FILES = 100

type _Fit = Callable[[str, Any], Any]  # given a preset's name and content


def load_policy(
    policy: str | Path | Mapping[str, object] | None = None,
    flags: Flags = Flags(),
    content: bytes | None = None,
) -> Policy:
    """Load a policy file, or a mapping of the same shape. With neither and no flags, nothing is allowed.

    `content` stands in for what the file holds.
    """
    path = Path(policy) if isinstance(policy, str | Path) else None
    top = _top(policy, content)
    own = [top, *_flag_parts(flags)]
    used: dict[Path, Part] = {}
    defined = [name for part in own for name, section in part.document.secrets.items() if section.to]

    def fit(name: str, preset: Any) -> Any:
        fitting = flags.fitting
        return fitted(preset, fitting, defined) if fitting and fitting.preset == name else preset

    for part in own:
        _follow_uses(part, [path.resolve()] if path else [], used, fit)
    parts = [*own, *used.values()]
    with_mode = next((part for part in reversed(own) if "mode" in part.document.model_fields_set), None)
    authorities, authority_inputs = authorities_of(top)
    uses = tuple(str(own[1].resolve(entry)) if names_a_file(entry) else entry for entry in flags.use)
    loaded = Policy(
        mode=with_mode.document.mode if with_mode else "allowlist",
        mode_origin=with_mode.source.origin("mode") if with_mode else None,
        allow=tuple(rule for part in parts for rule in rules_of(part, part.document.allow, "allow")),
        deny=tuple(rule for part in parts for rule in rules_of(part, part.document.deny, "deny")),
        ask=tuple(rule for part in parts for rule in rules_of(part, part.document.ask, "ask")),
        secrets=secrets_of(own, list(used.values())),
        upstream=upstream_of(top, authorities),
        registries=tuple(registry for part in parts for registry in registries_of(part)),
        sandbox=options_of(top),
        flags=None if isinstance(policy, Mapping) else replace(flags, use=uses),
        tests=tuple(test for part in parts for test in tests_of(part)),
        path=path and path.absolute(),
        inputs=(*(each for part in parts for each in part.inputs), *authority_inputs),
    )
    check_bindings(loaded)
    return loaded


def parse_rule(data: object) -> Rule:
    """One allow rule, as it would stand in a file."""
    source = yamlfile.Source("rule")
    part = Part(yamlfile.validate(PolicyDocument, {"allow": [data]}, source), source, Path())
    return rules_of(part, part.document.allow, "allow")[0]


def first_look(
    policy: str | Path | Mapping[str, object] | None, content: bytes | None
) -> tuple[dict[str, Setting], set[str]]:
    """Its options and the names of its secrets, which can be read before the rest of it is complete."""
    top = _top(policy, content)
    return options_of(top), set(top.document.secrets)


def _top(policy: str | Path | Mapping[str, object] | None, content: bytes | None) -> Part:
    return (
        _read(Path(policy), str(policy), content)
        if isinstance(policy, str | Path)
        else _given(policy, "policy")
    )


def _read(path: Path, name: str, content: bytes | None = None) -> Part:
    content, folder = yamlfile.read_file(path, name) if content is None else content, path.absolute().parent
    data, source = yamlfile.parse(content, name)
    inputs = (Input.of(path, content),)
    return Part(yamlfile.validate(PolicyDocument, data, source, folder), source, folder, inputs)


def _given(data: object, name: str) -> Part:
    source = yamlfile.Source(name)
    return Part(yamlfile.validate(PolicyDocument, data, source), source, Path.cwd())


def _flag_parts(flags: Flags) -> list[Part]:
    bindings: dict[str, list[str]] = {}
    for flag in flags.secrets:
        name, _, hosts = flag.partition("=")
        if not hosts.strip(", "):
            raise PolicyError(
                "--secret needs the hosts that may see it, as in --secret GITHUB_TOKEN=github.com"
            )
        bindings.setdefault(name.strip(), []).extend(_split(hosts))
    for name, targets in bindings.items():
        # A key typed in place of its host would be printed and logged as one.
        value = os.environ.get(name, "").strip()
        if value and any(value in target for target in targets):
            raise PolicyError(f"--secret {name}= takes the hosts that may see the secret, not its value")
    parts = [
        _given({"use": flags.use}, "--use"),
        _given({"allow": [host for flag in flags.allow for host in _split(flag)]}, "--allow"),
        _given({"secrets": {name: {"to": hosts} for name, hosts in bindings.items()}}, "--secret"),
    ]
    return [*parts, _given({"mode": flags.mode}, "--mode")] if flags.mode is not None else parts


def _split(hosts: str) -> list[str]:
    return [host for host in hosts.split(",") if host.strip()]


def _follow_uses(part: Part, chain: list[Path], used: dict[Path, Part], fit: _Fit) -> None:
    for index, entry in enumerate(part.document.use):
        try:
            is_file = names_a_file(entry)
            real = Path(os.path.realpath(part.resolve(entry))) if is_file else PRESETS / _preset_key(entry)
            if real in chain:
                raise PolicyError(f"`use` goes in a circle: {' -> '.join(p.name for p in [*chain, real])}")
            if real in used:
                continue
            if len(used) >= MAX_FILES:
                raise PolicyError(f"a policy may use at most {MAX_FILES} files")
            used[real] = _used_file(part, entry) if is_file else _preset(entry, fit)
        except PolicyError as error:
            raise part.source.error(("use", index), str(error)) from None
        if is_file:
            _check_used(used[real])
        _follow_uses(used[real], [*chain, real], used, fit)


def _preset_key(entry: str) -> str:
    name, colon, argument = entry.partition(":")
    return name.lower() + colon + argument


def _used_file(part: Part, entry: str) -> Part:
    name = os.path.normpath(Path(part.source.name).parent / entry) if entry[0] != "~" else entry
    return _read(part.resolve(entry), name)


def _preset(entry: str, fit: _Fit) -> Part:
    data, source = read_preset(entry)
    return Part(yamlfile.validate(PolicyDocument, fit(entry.lower(), data), source), source, Path("/"))


def _check_used(part: Part) -> None:
    for key in sorted(part.document.model_fields_set & {"mode", "upstream", "sandbox"}):
        raise part.source.error((key,), f"only the top policy file may set `{key}`: move it there")
    for name, secret in part.document.secrets.items():
        if secret.source and not secret.source.env:
            problem = (
                f"a file under `use` may read {name} only from a variable: move its `from` to the top file"
            )
            raise part.source.error(("secrets", name, "from"), problem)
