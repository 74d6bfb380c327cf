"""Adds allow rules to a policy's text, and leaves every other byte as it is."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from keyless_policies import yamlfile
from keyless_policies.errors import PolicyError
from keyless_policies.model import Rule

type RuleData = str | Mapping[str, Any]

_PLAIN = re.compile(r"[A-Za-z/](?:[\w./*@+-]|:(?=\w))*", re.ASCII)
_KEYWORDS = {"null", "true", "false", "yes", "no", "on", "off", "y", "n"}


def inline(value: object) -> str:
    """One line of YAML, in which any text stays text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{inline(key)}: {inline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    is_plain = isinstance(value, str) and _PLAIN.fullmatch(value) and value.lower() not in _KEYWORDS
    return str(value) if is_plain else json.dumps(value)


def rule_data(host: str, **fields: object) -> RuleData:
    given = {name: value for name, value in fields.items() if value}
    return {"host": host, **given} if given else host


def data_of(rule: Rule) -> RuleData:
    paths = [path.text for path in rule.paths or ()]
    limit = rule.limit and {name: count for name, count in asdict(rule.limit).items() if count}
    data = rule_data(
        rule.host.text,
        methods=sorted(rule.methods or ()),
        paths=paths,
        protocol=rule.protocol != "http" and rule.protocol,
        private=rule.private,
        limit=limit,
        follow=sorted(rule.follow),
        withhold=sorted(rule.withhold),
        api=rule.api,
    )
    conditions = {key: sorted(values) for key, values in rule.conditions}  # an empty one counts
    return {**({"host": data} if isinstance(data, str) else data), **conditions} if conditions else data


def with_allowed(content: bytes, name: str, rules: Sequence[RuleData]) -> bytes:
    for rule in rules:
        before = yamlfile.parse(content, name)[0] or {}
        try:
            text = content.decode()
        except UnicodeDecodeError:
            raise PolicyError(f"{name} is not UTF-8: save it as UTF-8, or add the rule by hand") from None
        mark = "\ufeff" * text.startswith("\ufeff")
        newline = "\r\n" if "\r\n" in text else "\n"
        content = (mark + _inserted(text.removeprefix(mark), rule, newline)).encode()
        old = before.get("allow") or []
        added = yamlfile.parse(inline(rule).encode(), name)[0]
        with suppress(PolicyError):
            if yamlfile.parse(content, name)[0] == {
                **before,
                "allow": [*(old if isinstance(old, list) else [old]), added],
            }:
                continue
        raise PolicyError(
            f"adding to `allow` in {name} would change more than that, as when an anchor shares the list. "
            f"Add this by hand: {inline(rule)}"
        )
    return content


def _inserted(text: str, rule: RuleData, newline: str) -> str:
    def splice(position: int, addition: str) -> str:
        return text[:position] + addition + text[position:]

    def after_line(position: int, *lines: str) -> str:
        end = text.find("\n", position) + 1 or len(text)
        start = newline if text[:end] and not text[:end].endswith("\n") else ""
        return splice(end, start + "".join(line + newline for line in lines))

    root = YAML(typ="safe", pure=True).compose(text)
    if not isinstance(root, MappingNode):
        return after_line(len(text), "allow:", f"  - {inline(rule)}")
    item = json.dumps(rule) if root.flow_style else inline(rule)  # a JSON file stays JSON
    key, value = next(((key, value) for key, value in root.value if key.value == "allow"), (None, None))
    indent = " " * root.start_mark.column
    if key is None or value is None:
        if root.flow_style:
            return splice(root.start_mark.index + 1, f'"allow": [{item}]' + ", " * bool(root.value))
        return after_line(len(text), f"{indent}allow:", f"{indent}  - {item}")
    start, end = value.start_mark.index, _end_of(value)
    if isinstance(value, SequenceNode) and value.flow_style:
        return splice(value.value[-1].end_mark.index, f", {item}") if value.value else splice(end - 1, item)
    if isinstance(value, SequenceNode):
        dash = re.search(r"^ *- +", text[text.rfind("\n", 0, start) + 1 :], re.MULTILINE)
        return after_line(end - 1, (dash[0] if dash else "  - ") + item)
    if isinstance(value, MappingNode) and not value.flow_style:
        column = " " * value.start_mark.column
        first = text[start:end].replace("\n", "\n  ")
        line_end = text.find("\n", end - 1) + 1 or len(text)
        rest = text[end:line_end].rstrip("\r\n")
        return f"{text[:start]}- {first}{rest}{newline}{column}- {item}{newline}{text[line_end:]}"
    if start == end:
        return after_line(key.end_mark.index, f"{indent}  - {item}")
    kept = (
        "" if isinstance(value, ScalarNode) and str(value.tag).endswith(":null") else f"{text[start:end]}, "
    )
    return f"{text[:start]}[{kept}{item}]{text[end:]}"


def _end_of(node: Node) -> int:
    """A block's own end mark lies after the comments that follow it."""
    while isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
    return int(node.end_mark.index)
