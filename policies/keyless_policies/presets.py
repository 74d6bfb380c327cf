"""Ready-made policies: their files, their arguments, and how one is fitted to an agent's login."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from keyless_policies.errors import PolicyError
from keyless_policies.model import Fitting

PRESETS = Path(__file__).with_name("presets")

# By preset: what its argument is called, what it looks like, and its default.
_ARGUMENTS = {"bedrock": ("REGION", r"[a-z]{2,4}(-[a-z]+)+-\d", "us-east-1")}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_preset(entry: str) -> bytes:
    name, _, argument = (word.strip() for word in entry.lower().partition(":"))
    if name not in preset_names():
        raise PolicyError(
            f"there is no preset {entry!r}. The presets are {', '.join(preset_names())}; a file is written as ./{entry}"
        )
    content = (PRESETS / f"{name}.yaml").read_bytes()
    if name not in _ARGUMENTS:
        if argument:
            raise PolicyError(f"the preset {name} takes no argument: write {name}")
        return content
    what, pattern, default = _ARGUMENTS[name]
    if not re.fullmatch(pattern, argument := argument or default):
        raise PolicyError(f"write {name}:{what}, as in {name}:{default}")
    return content.replace(what.encode(), argument.encode())


def fitted(preset: dict[str, Any], fitting: Fitting, defined: Collection[str]) -> dict[str, Any]:
    """`defined` are the secrets that the user has bound, whose own word stands."""
    usual, base = urlsplit(fitting.usual_url), urlsplit(fitting.base_url)

    def moved(rule: dict[str, Any]) -> dict[str, Any]:
        if base == usual or rule["host"].removesuffix(":443") != usual.hostname:
            return rule
        host = base.netloc if base.port else f"{base.netloc}:{443 if base.scheme == 'https' else 80}"
        paths = [base.path + path.removeprefix(usual.path) for path in rule["paths"]]
        return {**rule, "host": host, "paths": paths, "private": True}  # the user has named it

    (secret,) = preset["secrets"].values()
    secret = {**secret, **fitting.details, "to": list(map(moved, secret["to"]))}
    secrets = {fitting.secret: secret} if fitting.secret and fitting.secret not in defined else {}
    return {**preset, "allow": list(map(moved, preset["allow"])), "secrets": secrets}
