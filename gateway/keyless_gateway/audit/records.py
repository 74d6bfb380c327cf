"""What a line of a log must hold, so that no reader need check again."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

type Record = dict[str, Any]
type Row = dict[str, Any]

FIELDS = (
    *("time", "sandbox", "phase", "kind", "host", "port", "method", "path", "verdict", "reason", "rule"),
    *("status", "sent", "received", "ms", "secrets", "scrubbed"),
)
_TEXTS = ("message", "error", "failure", "detail", "address", "tool", "model", "answered_by", "program")
_NAMES = ("secrets", "carried", "lfs", "graphql", "mutations", "refs")
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*FIELDS, *_TEXTS), (str,)),
    **dict.fromkeys(("id", "port", "status", "sent", "received", "scrubbed"), (int,)),
    **dict.fromkeys((*_NAMES, "unswapped", "advice"), (list,)),
    **dict.fromkeys(("ms", "cost_usd"), (int, float)),
    **dict.fromkeys(("tokens", "capture"), (dict,)),
}


def _has(kind: type, *keys: str) -> Callable[[Any], bool]:
    return lambda value: type(value) is dict and all(type(value.get(key)) is kind for key in keys)


def _is_amount(number: float) -> bool:
    return 0 <= number < 1e18


def _each(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda values: all(map(check, values))


_CONTENTS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_NAMES, _each(str.__instancecheck__)),
    "advice": _each(_has(str, "under", "rule")),
    "unswapped": _each(_has(str, "secret", "header")),
    "tokens": lambda tokens: _has(int, "input", "output")(tokens) and all(map(_is_amount, tokens.values())),
    "capture": _has(int, "at"),
    **dict.fromkeys(("sent", "received", "ms", "cost_usd"), _is_amount),
}
_decode = json.JSONDecoder(parse_constant=int).raw_decode  # which refuses NaN


def parse_record(line: bytes) -> Record | None:
    """None if it is no record."""
    try:
        record, _ = _decode(line.decode())
        kind = record["type"]
        record.pop("n", None)
        record.pop("hash", None)
        if kind not in ("begin", "end", "row"):
            return record if type(kind) is str else None
        for name in _to_look_into(kind, tuple(record), tuple(map(type, record.values()))):
            if record[name] and not _CONTENTS[name](record[name]):
                return None
    except (ValueError, RecursionError, LookupError, TypeError, OverflowError):
        return None
    return record  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _to_look_into(kind: str, names: tuple[str, ...], types: tuple[type, ...]) -> tuple[str, ...]:
    """Raises ValueError. A log's records have few shapes."""
    given = {name: each for name, each in zip(names, types, strict=True) if each is not type(None)}
    needed = {"id", *({"time", "host"}.intersection(names) if kind == "end" else ("time", "host"))}
    if not needed <= given.keys() or any(
        each not in _TYPES.get(name, (each,)) for name, each in given.items()
    ):
        raise ValueError
    return tuple(given.keys() & _CONTENTS.keys())
