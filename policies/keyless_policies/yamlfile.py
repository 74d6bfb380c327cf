"""Reads YAML into a validated model, remembering the line of every value."""

import difflib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from keyless_policies.errors import PolicyError

MAX_BYTES = 1024**2
MAX_VALUES = 100_000
MAX_DEPTH = 20

type Location = tuple[str | int, ...]

_MAY_HOLD_A_KEY = re.compile(r"[\w+/=-]{20}|secrets|env|pass|token|key|@|\0", re.IGNORECASE)
_YAML_HINTS = {
    "alias": 'Put a value that starts with * in quotes, as in "*.example.com".',
    "'\\t'": "Indent with spaces, not tabs.",
    "single document": "A policy is one YAML document: remove the second `---`.",
}


@dataclass
class Source:
    """Where a document's values stand."""

    name: str
    lines: dict[Location, int] = field(default_factory=dict)
    text: bytes = b""

    def line(self, location: Location) -> int | None:
        # A lone value may stand for a list of one, so its place has no index.
        known: Location = ()
        for part in location:
            spellings = [(*known, part), (*known, str(part).replace("_", "-"))]
            known = next((each for each in spellings if each in self.lines), known)
        return self.lines.get(known)

    def origin(self, *location: str | int) -> str:
        line = self.line(location)
        return f"{self.name}:{line}" if line else self.name

    def error(self, location: Location, problem: str) -> PolicyError:
        return PolicyError(self.describe(location, problem))

    def describe(self, location: Location, problem: str) -> str:
        # Someone may have pasted a key under these.
        shown = (
            ""
            if {"secrets", "env", "environment", "upstream"} & {*location} and "to" not in location
            else self.quote(self.line(location))
        )
        return f"{self.origin(*location)}: {problem}{shown}"

    def quote(self, number: int | None) -> str:
        lines = self.text.decode("utf-8-sig", errors="replace").split("\n")
        line = lines[number - 1].strip() if number and number <= len(lines) else ""
        return f"\n  {number} | {line}" if 0 < len(line) < 200 and not _MAY_HOLD_A_KEY.search(line) else ""


def read_file(path: Path, name: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"cannot read {name}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise PolicyError(f"{name} is over the limit of {MAX_BYTES // 1024} KiB")
    return content


def parse(content: bytes, name: str) -> tuple[Any, Source]:
    source = Source(name, text=content)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        root = yaml.compose(content)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if type(error).__name__ == "MaxDepthExceededError":
            problem = f"it is nested more than {MAX_DEPTH} levels deep"
        hint = next((hint for sign, hint in _YAML_HINTS.items() if sign in problem), "")
        hint = hint or pasting_hint(content.decode(errors="replace"))
        message = f"{name}:{mark.line + 1}: not valid YAML: {problem}. {hint}".strip()
        raise PolicyError(message + source.quote(mark.line + 1)) from None
    except YAMLError:
        raise PolicyError(f"{name} holds bytes that are not text: save it as UTF-8") from None
    return (None if root is None else _plain(root, (), source)), source


def validate[T: BaseModel](model: type[T], data: object, source: Source, folder: Path | None = None) -> T:
    """Relative paths in the data start from the folder."""
    try:
        return model.model_validate(data, context=folder)
    except ValidationError as error:
        problems = [source.describe(e["loc"], explain(model, e)) for e in error.errors()[:10]]
        problems.append(pasting_hint(source.text.decode(errors="replace")))
        raise PolicyError("\n".join(filter(None, problems))) from None


def pasting_hint(text: str) -> str:
    """What came along when a file that does not read was copied from a page."""
    if text.lstrip().startswith("```"):
        return "Remove the lines of backticks."
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    return f"Line {before.count('\n') + 1} has a no-break space: type a plain one." if found else ""


def explain(model: type[BaseModel], error: ErrorDetails) -> str:
    """A validation error in plain words. It never quotes the input, which may be a pasted key."""
    keys = [part for part in error["loc"] if isinstance(part, str) and part != "[key]"]
    key = keys[-1] if keys and "[key]" not in error["loc"] else ""
    match error["type"]:
        case "extra_forbidden":
            known = _keys_at(model, error["loc"][:-1])
            guess = difflib.get_close_matches(key.lower(), known, n=1)
            return f"unknown key {key}: " + (
                f"did you mean {guess[0]}?" if guess else f"use {', '.join(known)}"
            )
        case "missing":
            return f"`{key}` is missing"
        case "too_short":
            return f"`{key}` is empty: list at least one, or leave the key out"
        case "model_type" | "dict_type":
            return f"{key or 'the file'} must hold `key: value` pairs"
        case "value_error":
            return error["msg"].removeprefix("Value error, ")
    return f"{key}: {error['msg'].replace('Input should', 'it must', 1)}".removeprefix(": ")


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    schema = model.model_json_schema()

    def mapping(node: Any) -> Any:
        while "properties" not in node and not isinstance(node.get("additionalProperties"), dict):
            if "$ref" in node:
                node = schema["$defs"][node["$ref"].split("/")[-1]]
            else:
                node = node.get("items") or next(
                    n for n in node["anyOf"] if n.keys() & {"$ref", "items", "additionalProperties"}
                )
        return node

    node = mapping(schema)
    for part in location:
        if isinstance(part, str):
            node = mapping(node.get("properties", {}).get(part) or node["additionalProperties"])
    return list(node["properties"])


def _plain(node: Node, location: Location, source: Source) -> object:
    """A node as dicts, lists and text. Numbers stay as typed: 1.10 is not 1.1, and 010 is not 8."""
    source.lines.setdefault(location, node.start_mark.line + 1)
    if len(source.lines) > MAX_VALUES or len(location) > MAX_DEPTH:
        raise source.error(
            (), f"with its aliases expanded, it has over {MAX_VALUES} values or {MAX_DEPTH} levels"
        )
    if isinstance(node, SequenceNode):
        return [_plain(item, (*location, index), source) for index, item in enumerate(node.value)]
    if not isinstance(node, MappingNode):
        return None if str(node.tag).endswith(":null") else node.value
    mapping, merged = dict[str, object](), dict[str, object]()
    for key_node, value_node in node.value:
        key, line = key_node.value, key_node.start_mark.line + 1
        if str(key_node.tag).endswith(":merge"):
            others = _plain(value_node, (*location, key), source)
            for other in others if isinstance(others, list) else [others]:
                if not isinstance(other, dict):
                    raise PolicyError(f"{source.name}:{line}: << takes a mapping, or a list of them")
                merged = other | merged
            continue
        if not isinstance(key, str):
            raise PolicyError(f"{source.name}:{line}: a key must be plain text")
        if key in mapping:
            first = source.lines[(*location, key)]
            raise PolicyError(f"{source.name}:{line}: {key} already stands on line {first}: join the two")
        source.lines[(*location, key)] = line
        mapping[key] = _plain(value_node, (*location, key), source)
    return merged | mapping
