"""Ready-made policies: their files, their arguments, and how one is fitted to an agent's login."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from keyless_policies import github, yamlfile
from keyless_policies.apis import known_api
from keyless_policies.errors import PolicyError
from keyless_policies.model import Fitting

PRESETS = Path(__file__).with_name("presets")

_REGION = re.compile(r"[a-z]{2,4}(-[a-z]+)+-\d")
_USUAL_REGION = "us-east-1"


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_preset(entry: str) -> tuple[Any, yamlfile.Source]:
    name, _, argument = (word.strip() for word in entry.partition(":"))
    if (name := name.lower()) not in preset_names():
        raise PolicyError(
            f"there is no preset {entry!r}. The presets are {', '.join(preset_names())}; a file is written as ./{entry}"
        )
    content = (PRESETS / f"{name}.yaml").read_bytes()
    if name == "bedrock":
        if not _REGION.fullmatch(region := argument.lower() or _USUAL_REGION):
            raise PolicyError(f"write bedrock:REGION, as in bedrock:{_USUAL_REGION}")
        content = content.replace(b"REGION", region.encode())
    elif argument and not name.startswith("github"):
        raise PolicyError(f"the preset {name} takes no argument: write {name}")
    data, source = yamlfile.parse(content, f"preset {name}" + f":{argument}" * bool(argument))
    return (github.narrowed(data, name, argument) if argument and name.startswith("github") else data), source


def fitted(preset: dict[str, Any], fitting: Fitting, defined: Collection[str]) -> dict[str, Any]:
    """`defined` are the secrets that the user has bound, whose own word stands."""
    usual, base = urlsplit(fitting.usual_url), urlsplit(fitting.base_url)

    def moved(rule: dict[str, Any]) -> dict[str, Any]:
        if base == usual or rule["host"].removesuffix(":443") != usual.hostname:
            return rule
        host = base.netloc if base.port else f"{base.netloc}:{443 if base.scheme == 'https' else 80}"
        paths = [base.path + path.removeprefix(usual.path) for path in rule["paths"]]
        return {**rule, "host": host, "paths": paths, "private": True, "api": known_api(usual.hostname or "")}

    (secret,) = preset["secrets"].values()
    secret = {**secret, **fitting.details, "to": list(map(moved, secret["to"]))}
    secrets = {fitting.secret: secret} if fitting.secret and fitting.secret not in defined else {}
    return {**preset, "allow": list(map(moved, preset["allow"])), "secrets": secrets}
