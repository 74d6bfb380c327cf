"""Reads a secret's value from where the policy says it is. No error here quotes what was read."""

import io
import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

import trio
from dotenv.parser import parse_stream
from pydantic import SecretBytes

from keyless_gateway import limits
from keyless_gateway.errors import SecretError
from keyless_gateway.secrets.commands import output_of
from keyless_policies.model import (
    AWS_VARIABLES,
    CommandSource,
    DotenvSource,
    EnvSource,
    FileSource,
    IssuedSource,
    Secret,
)

type _Runner = Callable[[CommandSource], Awaitable[bytes]]

_FILE_BYTES = limits.MIB
_AWS_KEYS = ("AccessKeyId", "SecretAccessKey", "SessionToken")


async def read_secret(
    secret: Secret, environ: Mapping[str, str], *, may_prompt: bool
) -> dict[str, SecretBytes]:
    """Its values, by their variables in the sandbox."""
    try:
        run = partial(output_of, environ=environ, most_bytes=_FILE_BYTES, may_prompt=may_prompt)
        found = await (_aws_texts if secret.signs else _texts)(secret, environ, run)
        return {name: SecretBytes(_checked(text, place, secret)) for name, (place, text) in found.items()}
    except SecretError as error:
        raise SecretError(f"secret {secret.name} ({secret.origin}): {error}") from None


async def _texts(secret: Secret, environ: Mapping[str, str], run: _Runner) -> dict[str, tuple[str, str]]:
    match secret.source:
        case IssuedSource():
            return {}
        case EnvSource(variable):
            return {secret.name: _variable(environ, variable)}
        case DotenvSource(path, key):
            _, content = await _content(secret.source, run)
            return {secret.name: (f"{key} in {path}", _dotenv_value(content, path, key))}
        case source:
            return {secret.name: await _content(source, run)}


async def _aws_texts(secret: Secret, environ: Mapping[str, str], run: _Runner) -> dict[str, tuple[str, str]]:
    place, found = "the environment", environ
    if not isinstance(secret.source, EnvSource | IssuedSource):
        place, content = await _content(secret.source, run)
        if isinstance(secret.source, DotenvSource):
            found = {each.key: each.value or "" for each in parse_stream(io.StringIO(content)) if each.key}
        else:
            try:
                data = json.loads(content)
                found = {
                    name: str(data.get(key) or "") for name, key in zip(AWS_VARIABLES, _AWS_KEYS, strict=True)
                }
            except (ValueError, AttributeError):
                raise SecretError(
                    f"{place} is not the JSON that `aws configure export-credentials` prints"
                ) from None
    for name in AWS_VARIABLES[:2]:
        if not found.get(name):
            raise SecretError(f"{place} has no {name}")
    return {name: (f"{name} in {place}", found[name]) for name in AWS_VARIABLES if found.get(name)}


def _variable(environ: Mapping[str, str], name: str) -> tuple[str, str]:
    if name not in environ:
        raise SecretError(f"the variable {name} is not set. Export it, or give the secret a `from`")
    return f"the variable {name}", environ[name]


async def _content(source: FileSource | DotenvSource | CommandSource, run: _Runner) -> tuple[str, str]:
    if isinstance(source, CommandSource):
        place = f"the output of {source.argv[0]}"
        return place, _decode(await run(source), place)
    return str(source.path), await trio.to_thread.run_sync(_read_text, source.path, abandon_on_cancel=True)


def _checked(text: str, place: str, secret: Secret) -> bytes:
    text = text.strip()
    if not text:
        raise SecretError(f"{place} is empty")
    if not text.isprintable():
        raise SecretError(f"{place} has a line break or an invisible character inside: give the value alone")
    value = text.encode()
    if len(value) > limits.SECRET_BYTES:
        raise SecretError(f"{place} is over the limit of {limits.SECRET_BYTES} bytes")
    if text in (secret.prefix or ""):
        raise SecretError("`prefix` holds the whole value: shorten it")
    if secret.scrub and len(value) < limits.MIN_SCRUBBED_SECRET_BYTES:
        raise SecretError(
            f"{place} is under {limits.MIN_SCRUBBED_SECRET_BYTES} bytes, and replacing so short a value in "
            "known text would give it away. Use a longer one, or set `scrub: false` on the secret"
        )
    return value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _decode(file.read(_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise SecretError(f"cannot read {path}: {error.strerror}") from None


def _decode(content: bytes, place: str) -> str:
    if len(content) > _FILE_BYTES:
        raise SecretError(f"{place} is over the limit of {_FILE_BYTES} bytes")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SecretError(f"{place} is not UTF-8 text: save it as UTF-8") from None


def _dotenv_value(content: str, path: Path, key: str) -> str:
    bindings = list(parse_stream(io.StringIO(content)))
    values = {binding.key: binding.value or "" for binding in bindings if binding.key}
    if key in values:
        return values[key]
    if other_case := next((name for name in values if name.lower() == key.lower()), None):
        raise SecretError(f"{path} has {other_case}, not {key}: rename it, or set `key: {other_case}`")
    if broken := next((binding for binding in bindings if binding.error), None):
        raise SecretError(f"{path} has no {key}, and its line {broken.original.line} is not KEY=value")
    raise SecretError(f"{path} has no {key}: add it, or set `key` to the name it has there")
