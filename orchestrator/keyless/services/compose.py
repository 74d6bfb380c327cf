"""Reads Compose files into one document: variables, `include`, `extends` and the override file."""

import io
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from keyless.services.files import ProjectFiles
from keyless.services.sections import as_mapping
from keyless.spec.errors import UsageError
from keyless.spec.templates import interpolate
from keyless.workspaces import private
from keyless_policies import yamlfile
from keyless_policies.options import FOLDER_KEY
from keyless_policies.yamlfile import Source

_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_TABLES = ("services", "volumes", "configs", "secrets")
_MAPPINGS = {"environment", "depends_on", "networks", "args"}
_REPLACED = {"command", "entrypoint", "test"}
_MOST_FILES, _MOST_CHARACTERS = 50, 8 * 1024**2


@dataclass
class Entry:
    """A service, volume, config or secret, as written."""

    data: Any
    source: Source
    location: tuple[str, ...]
    folder: Path
    top: Path  # no path of its may lead outside this and the shared folders

    def error(self, problem: str, *key: str) -> UsageError:
        return UsageError(f"{self.source.origin(*self.location, *key)}: {self.location[-1]}: {problem}")


@dataclass
class Project:
    files: ProjectFiles
    given: Mapping[str, str]  # never the host's own variables, which a stranger's file could ask for
    variables: dict[str, str] = field(default_factory=dict)
    tables: dict[str, dict[str, Entry]] = field(default_factory=lambda: {name: {} for name in _TABLES})
    written_mounts: list[tuple[str, Path]] = field(default_factory=list)  # each after its service's name
    _count: int = 0
    _room: int = _MOST_CHARACTERS

    async def add_file(self, place: Path) -> None:
        """A file, or a folder with its usual file and that one's override."""
        paths = [place]
        if place.is_dir():
            if not (found := next((place / name for name in _FILE_NAMES if (place / name).exists()), None)):
                raise UsageError(f"{place} has no {_FILE_NAMES[0]}: give --compose the file")
            paths = [
                found,
                *(each for each in [found.with_suffix(f".override{found.suffix}")] if each.exists()),
            ]
        self.files.folders.append(folder := private.real(paths[0].parent))
        try:
            if (folder / ".env").is_file() and not self.files.is_closed(folder / ".env"):
                self.variables = await self.read_env(self.files.find(folder, folder, ".env"))
            self.variables |= self.given
            for path in paths:
                self._add(folder, self.files.find(folder, folder, path.name))
        except (ValueError, OSError) as error:
            raise UsageError(f"cannot use {place}: {error}") from None

    def add_service(self, name: str, data: dict[str, Any], origin: str) -> None:
        """One of the user's own, which adds to any of that name in a file."""
        self.files.folders.append(folder := private.real(Path(data.get(FOLDER_KEY, "."))))
        self.variables |= self.given
        self._put("services", name, Entry(data, Source(origin), ("services", name), folder, folder))

    def underlay(self, name: str, data: Mapping[str, Any], folder: Path) -> None:
        """What a file says of that service goes on top."""
        self.files.folders.append(folder := private.real(folder))
        self.variables |= self.given
        entry = self.tables["services"].setdefault(
            name, Entry({}, Source(str(folder)), ("services", name), folder, folder)
        )
        entry.data = _merged(data, entry.data or {})

    async def read_env(self, path: Path) -> dict[str, str]:
        """Raises ValueError."""
        found = dict[str, str]()
        for line in parse_stream(
            io.StringIO((await self.files.shown(path)).decode("utf-8-sig"), newline=None)
        ):
            if line.error:
                raise ValueError(f"line {line.original.line} of {path} is not KEY=value")
            if line.key and line.value is not None:
                is_literal = line.original.string.partition("=")[2].lstrip().startswith("'")
                known = ChainMap(dict(self.given), found, self.variables)
                found[line.key] = line.value if is_literal else self._expand(line.value, known, set())
        return found

    def resolved(self, entry: Entry, seen: tuple[Entry, ...] = ()) -> Any:
        """With its variables, and with what it extends."""
        unset = set[str]()
        try:
            data = _interpolated(entry.data or {}, partial(self._expand, known=self.variables, unset=unset))
        except ValueError as error:
            raise entry.error(str(error)) from None
        for name in sorted(unset):
            self.files.warn(
                f"{entry.source.name}: {name} is empty, as the host's variables stay out. Set it with --env"
            )
        if not isinstance(data, dict):
            raise entry.error("it must hold `key: value` pairs")
        if not (extended := data.pop("extends", None)):
            return data
        try:
            name, file = (
                (extended, None) if isinstance(extended, str) else (extended["service"], extended.get("file"))
            )
            table = (
                self._read(entry.top, self.files.find(entry.top, entry.folder, file))[1]
                if file
                else self.tables
            )
            base = table["services"][name]
        except (KeyError, TypeError, ValueError, OSError) as error:
            why = error if isinstance(error, ValueError) else "it names no service that is there"
            raise entry.error(f"`extends` cannot be used: {why}", "extends") from None
        if len(seen) > _MOST_FILES:
            raise entry.error("`extends` goes in a circle", "extends")
        inherited = self.resolved(base, (*seen, entry))
        if base.folder != entry.folder and inherited.keys() & {"build", "env_file", "volumes"}:
            raise entry.error("`extends` cannot bring paths from another folder: use `include`", "extends")
        return _merged(inherited, data)

    def _add(self, top: Path, path: Path) -> None:
        includes, tables = self._read(top, path)
        for each in includes if isinstance(includes, list) else [includes]:
            places = each.get("path") if isinstance(each, dict) else each
            for place in places if isinstance(places, list) else [places]:
                self._add(top, self.files.find(top, path.parent, interpolate(str(place), self.variables)))
        for table, entries in tables.items():
            for name, entry in entries.items():
                self._put(table, name, entry)

    def _expand(self, text: str, known: Mapping[str, str], unset: set[str]) -> str:
        self._room -= len(text := interpolate(text, known, unset.add))
        if self._room < 0:
            raise ValueError(f"with their variables, the files come to over {_MOST_CHARACTERS} characters")
        return text

    def _put(self, table: str, name: str, entry: Entry) -> None:
        if earlier := self.tables[table].get(name):
            entry = Entry(
                _merged(earlier.data, entry.data),
                earlier.source,
                earlier.location,
                earlier.folder,
                earlier.top,
            )
        self.tables[table][name] = entry

    def _read(self, top: Path, path: Path) -> tuple[Any, dict[str, dict[str, Entry]]]:
        self._count += 1
        if self._count > _MOST_FILES:
            raise ValueError(
                f"it comes to over {_MOST_FILES} files, or `include` or `extends` goes in a circle"
            )
        content = self.files.redactor.content(yamlfile.read_file(path, str(path)))
        if b" !reset" in content or b" !override" in content:
            raise ValueError("!reset and !override are not supported: write the service out in one file")
        data, source = yamlfile.parse(content, str(path))
        if not isinstance(data, dict) or not all(
            isinstance(data.get(table) or {}, dict) for table in _TABLES
        ):
            raise ValueError(f"{path} must hold `services`, with `key: value` pairs")
        for key in data.keys() - {*_TABLES, "include", "version", "name", "networks"}:
            if not key.startswith("x-"):
                raise source.error((key,), f"unknown key {key}: use {', '.join(_TABLES)}")
        return data.get("include") or [], {
            table: {
                name: Entry(each, source, (table, name), path.parent, top)
                for name, each in (data.get(table) or {}).items()
            }
            for table in _TABLES
        }


def _interpolated(value: Any, expand: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {
            key: each if key == FOLDER_KEY else _interpolated(each, expand) for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_interpolated(each, expand) for each in value]
    return expand(value) if isinstance(value, str) else value


def _merged(below: Any, above: Any, key: str = "") -> Any:
    if key in _MAPPINGS:
        below, above = as_mapping(below), as_mapping(above)
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {name: _merged(below.get(name), each, name) for name, each in above.items()}
    if isinstance(below, list) and isinstance(above, list) and key not in _REPLACED:
        return below + above
    return above
