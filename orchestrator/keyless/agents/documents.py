"""Agents' settings files, which are JSON or TOML and have several authors."""

import json
import tomllib
from collections.abc import Iterable
from typing import Any

import tomli_w


def read(path: str, text: str) -> dict[str, Any] | None:
    """None unless it is a valid document of the kind that its name says."""
    try:
        data = {"json": json.loads, "toml": tomllib.loads}[path.rpartition(".")[2]](text)
    except (KeyError, ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) else None


def write(path: str, data: dict[str, Any]) -> str:
    return tomli_w.dumps(data) if path.endswith(".toml") else json.dumps(data, indent=2) + "\n"


def overlaid(path: str, under: str, over: str) -> str | None:
    """None unless both are documents."""
    below, above = read(path, under), read(path, over)
    return None if below is None or above is None else write(path, _merged(below, above))


def joined(files: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Of two with one path, the later wins, key by key if it can."""
    result = dict[str, str]()
    for path, text in files:
        result[path] = (path in result and overlaid(path, result[path], text)) or text
    return result


def _merged(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: _merged(below.get(key), value) for key, value in above.items()}
    return above
