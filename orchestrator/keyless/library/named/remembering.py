"""The options that a named sandbox keeps from one start to the next."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from keyless.library.named.records import Record
from keyless.library.options import AGENT_OPTIONS
from keyless.spec.errors import UsageError
from keyless.spec.settings import BASES
from keyless.workspaces.masks import holds_a_secret
from keyless_policies.options import FOLDER_KEY, WORKSPACE

type Options = dict[str, Any]

_MAY_HOLD_SECRETS = ("setup", "install", "agent_arg", "service", "services")


def without_secrets(given: Mapping[str, Any]) -> tuple[Options, list[str]]:
    """Those that can be stored, and the names of the others."""
    kept, forgotten = dict[str, Any](), [name for name, value in given.items() if value is None]
    for name, value in given.items():
        if name == "env":
            kept[name] = {key: text for key, text in value.items() if not holds_a_secret(f"{key}={text}")}
            forgotten += [f"env {key}" for key in value if key not in kept[name]]
        elif name in _MAY_HOLD_SECRETS:
            items = value.items() if isinstance(value, dict) else value
            kept[name] = type(value)(each for each in items if not any(map(holds_a_secret, _texts(each))))
            forgotten += [name] * (kept[name] != value)
        else:
            kept[name] = value
    return {name: value for name, value in kept.items() if value not in (None, {}, [])}, forgotten


def recalled(record: Record, given: Mapping[str, Any], dropped: Collection[str]) -> tuple[Options, list[str]]:
    """Each that is given replaces the one of its name, and those that it cannot go with. Then those still lacking."""
    earlier = dict(record.options)
    mounts_workspace = any(each.get("target", WORKSPACE) == WORKSPACE for each in given.get("mount", ()))
    displaced = [
        *dropped,
        *BASES * any(name in given for name in BASES),
        *("copy", "copy_out") * mounts_workspace,
        *AGENT_OPTIONS * (given.get("agent", earlier.get("agent")) != earlier.get("agent")),
    ]
    if "copy" in given and "mount" in earlier:
        earlier["mount"] = [each for each in earlier["mount"] if each.get("target", WORKSPACE) != WORKSPACE]
    options = {
        name: value for name, value in earlier.items() if name not in displaced and value != []
    } | dict(given)
    if env := {**({} if "env" in dropped else earlier.get("env", {})), **given.get("env", {})}:
        options["env"] = env
    again = {*given, *dropped, *(f"env {each}" for each in env)}
    lacking = [
        name for name in record.forgotten if name not in again and name.partition(" ")[0] not in dropped
    ]
    if "policy" in lacking:  # without its deny rules, it could reach more than before
        raise UsageError(
            f"{record.name} was started with a policy that is no file. Give it with -p, or pass --reset"
        )
    return options, lacking


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for name in dict.fromkeys((*after, *before)):
        if name not in after:
            yield f"no longer {shown({name: before[name]})}"
        elif before.get(name) != after[name]:
            yield shown({name: after[name]}) + (
                f" (was {' '.join(_words(name, before[name]))})" if name in before else ""
            )


def shown(options: Mapping[str, Any]) -> str:
    """Nearly as they would be typed."""
    flags = []
    for name, value in options.items():
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        flags += [flag] if isinstance(value, bool) else [f"{flag} {word}" for word in _words(name, value)]
    return " ".join(flags)


def _words(name: str, value: Any) -> list[str]:
    match name, value:
        case "mount", _:
            words = [
                f"{each['source']}:{each.get('target', WORKSPACE)}" + ":ro" * each.get("read_only", False)
                for each in value
            ]
        case "publish", _:
            words = [f"{each.get('host_port')}:{each['port']}".removeprefix("None:") for each in value]
        case "env", _:
            words = [f"{key}={text}" for key, text in value.items()]
        case (("memory" | "swap" | "disk" | "log_size"), int()) if value and not value % 1024**2:
            words = [f"{value // 1024**3}g" if not value % 1024**3 else f"{value // 1024**2}m"]
        case _:
            words = list(map(str, value if isinstance(value, list | dict) else [value]))
    return list(map(shlex.quote, words))


def _texts(value: Any) -> Iterator[str]:
    """Each setting in it, on its own."""
    if isinstance(value, dict):
        for key, each in value.items():
            if key not in (FOLDER_KEY, "image"):
                yield from _texts(each if isinstance(each, dict | list) else f"{key}={each}")
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts(each)
    else:
        yield from re.split(r",(?=\w+=)", re.sub(r"sha256[:=]\w+", "", str(value)))
