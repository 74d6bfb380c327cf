"""Field types that accept values as people write them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    StringConstraints,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?")
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*([smhd]?)")


def parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value.strip().lower())):
        raise ValueError(f"{value!r} is not a size: write it as in 512m or 4g")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def parse_seconds(text: str) -> float:
    if not (match := _DURATION.fullmatch(text.strip().lower())):
        raise ValueError(f"{text!r} is not a duration: write it as in 90, 15m or 2h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def names_a_file(text: str) -> bool:
    """As against a preset or an agent."""
    has_argument = re.match(r"[A-Za-z-]+:", text)
    return not has_argument and ("/" in text or text.lower().endswith((".yaml", ".yml")))


def _as_list(value: object) -> object:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        # The text may be a pasted key, so it is not repeated.
        raise ValueError("a variable's name has only letters, digits and underscores, and no leading digit")
    return text


def _host_path(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context or Path.cwd()
    return folder / os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user


def _not_blank(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("the path is empty: write . for the current folder")
    return value


class _OneToo:
    """Tells editors that a lone item, or nothing, will do for the list."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        many = handler(core)
        return {"anyOf": [many, many["items"], {"type": "null"}]}


Folded = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)

type OneOrMany[T] = Annotated[list[T], BeforeValidator(_as_list), _OneToo]
type Trimmed = Annotated[str, StringConstraints(strip_whitespace=True)]
type VariableName = Annotated[Trimmed, AfterValidator(_variable_name)]
type HostPath = Annotated[Path, BeforeValidator(_not_blank), AfterValidator(_host_path)]
type Dollars = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(
        lambda value: value.strip().removeprefix("$") if isinstance(value, str) else value, float | str
    ),
]
type Size = Annotated[int, BeforeValidator(parse_size, int | str)]
type Seconds = Annotated[
    float,
    BeforeValidator(lambda value: parse_seconds(value) if isinstance(value, str) else value, float | str),
]


class Section(BaseModel):
    """A mapping in a file. Unknown keys are errors, and a key with nothing under it is an empty mapping."""

    model_config = ConfigDict(
        extra="forbid",
        defer_build=True,
        frozen=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_empty(cls, value: object) -> object:
        return {} if value is None else value
