"""What a Dockerfile asks for. Whatever cannot be built is refused here, before anything runs."""

import csv
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from keyless.images.dockerfiles.syntax import Instruction, Unbuildable, expand, instructions_in
from keyless.images.dockerfiles.trees import clean
from keyless.spec.errors import BuildError
from keyless.spec.recipe import Recipe

BASE_ARGUMENT, DEFAULT, SCRATCH = "KEYLESS_BASE", "keyless/default", "scratch"

_MOST_BYTES, _MOST_INSTRUCTIONS = 1024**2, 2000
_COPYING = {"chown", "chmod", "link"}
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network"},
    "COPY": {*_COPYING, "from"},
    "ADD": {*_COPYING, "checksum"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
    **{name: set[str]() for name in ("ARG", "ENV", "LABEL", "USER", "WORKDIR", "SHELL", "CMD", "ENTRYPOINT")},
    **{name: set[str]() for name in ("EXPOSE", "VOLUME", "STOPSIGNAL", "MAINTAINER")},
}
_MOUNT_SPELLINGS = {"dst": "target", "destination": "target", "src": "source"}


@dataclass(eq=False)
class Stage:
    base: "Stage | str"
    instructions: list[Instruction] = field(default_factory=list)
    sources: "dict[str, Stage | str]" = field(default_factory=dict)  # by what its `from` options say


@dataclass
class Dockerfile:
    path: Path
    text: str
    arguments: dict[str, str]  # those from before the first FROM
    given: Mapping[str, str]  # those that win over a default
    stages: list[Stage]  # those that the last one needs, each after those that it needs

    @property
    def images(self) -> list[str]:
        needed = (each for stage in self.stages for each in (stage.base, *stage.sources.values()))
        return list(dict.fromkeys(each for each in needed if isinstance(each, str) and each != SCRATCH))


def read(recipe: Recipe, machine: str = platform.machine()) -> Dockerfile:
    """`machine` is the engine's. Raises BuildError."""
    path = Path(recipe.base)
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise Unbuildable(f"it is over the limit of {_MOST_BYTES} bytes")
        return _staged(recipe, path.read_text("utf-8-sig"), machine)
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BuildError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except Unbuildable as error:
        raise BuildError(f"cannot build {path}: {error}") from None


def mounts_of(instruction: Instruction, variables: Mapping[str, str]) -> Iterator[dict[str, str]]:
    for text in (text for name, text in instruction.flags if name == "mount"):
        fields = (each.partition("=") for each in next(csv.reader([expand(text, variables)]), []))
        yield {"type": "bind"} | {
            _MOUNT_SPELLINGS.get(key.lower(), key.lower()): value for key, _, value in fields
        }


@contextmanager
def blaming(instruction: Instruction) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise Unbuildable(f"{instruction}: {error}") from None


class _Anything(dict[str, str]):
    """Stands for the variables that are known only during the build."""

    def __contains__(self, name: object) -> bool:
        return True

    def get(self, name: str, default: object = None) -> str:
        return "0"


def _staged(recipe: Recipe, text: str, machine: str) -> Dockerfile:
    path = Path(recipe.base)
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    ours = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture, "VARIANT": ""}
    arguments = {side + name: value for side in ("BUILD", "TARGET") for name, value in ours.items()}
    arguments |= {BASE_ARGUMENT: DEFAULT, **recipe.arguments}
    given, stages, named, starts = (
        dict(arguments),
        list[Stage](),
        dict[str, Stage](),
        dict[Stage, Instruction](),
    )
    for number, instruction in enumerate(instructions_in(text)):
        with blaming(instruction):
            if number == _MOST_INSTRUCTIONS:
                raise Unbuildable(f"it is past the limit of {_MOST_INSTRUCTIONS} instructions")
            if instruction.keyword == "FROM":
                image, *alias = (expand(word, arguments) for word in instruction.words or [""])
                if not image or (alias and (len(alias) != 2 or alias[0].upper() != "AS")):
                    raise Unbuildable(
                        "write FROM IMAGE, or FROM IMAGE AS NAME, and give each ARG in it a default"
                    )
                stages.append(stage := Stage(named.get(image.lower(), image)))
                named |= dict.fromkeys([str(len(stages) - 1), *map(str.lower, alias[1:])], stage)
                starts[stage] = instruction
            elif stages:
                stages[-1].instructions.append(instruction)
            elif instruction.keyword == "ARG":
                for name, has_default, default in (word.partition("=") for word in instruction.words):
                    arguments |= (
                        {name: expand(default, arguments)} if has_default and name not in given else {}
                    )
            else:
                break
    if not stages:
        raise Unbuildable("it does not start with a FROM line, so it is not a Dockerfile")
    if recipe.target and recipe.target.lower() not in named:
        raise Unbuildable(f"it has no stage {recipe.target}")
    needed = {named[recipe.target.lower()] if recipe.target else stages[-1]}
    for stage in (each for each in reversed(stages) if each in needed):
        for instruction in (starts[stage], *stage.instructions):
            with blaming(instruction):
                _check(instruction, arguments, recipe.context or path.parent)
                for name in filter(
                    None,
                    [
                        instruction.flag("from"),
                        *(each.get("from") for each in mounts_of(instruction, _Anything())),
                    ],
                ):
                    source = stage.sources[name] = named.get(name.lower(), name)
                    if isinstance(source, Stage) and stages.index(source) >= stages.index(stage):
                        raise Unbuildable(f"the stage {name} must come before the one that uses it")
        needed |= {each for each in (stage.base, *stage.sources.values()) if isinstance(each, Stage)}
    return Dockerfile(path, text, arguments, recipe.arguments, [stage for stage in stages if stage in needed])


def _check(instruction: Instruction, arguments: Mapping[str, str], folder: Path) -> None:
    keyword, anything = instruction.keyword, _Anything()
    if keyword not in _FLAGS:
        raise Unbuildable(f"{keyword} is {'not supported' if keyword == 'ONBUILD' else 'no instruction'}")
    for name, value in instruction.flags:
        if name not in _FLAGS[keyword] or (name == "network" and value not in ("none", "default")):
            raise Unbuildable(f"--{name}{'=' * bool(value)}{value} is not supported")
        if "$" in value and (name == "from" or re.search(r"from=[^,]*\$", value)):
            raise Unbuildable("`from` takes no variable: name that image in a FROM line of its own")
    if not instruction.rest or (keyword == "SHELL" and not instruction.as_list):
        raise Unbuildable(
            'it needs a list such as ["bash", "-c"]' if instruction.rest else "it needs an argument"
        )
    wanted, ours = expand(instruction.flag("platform"), arguments).lower(), arguments["TARGETPLATFORM"]
    if (
        wanted
        and wanted.removeprefix("linux/").replace("x86_64", "amd64").replace("aarch64", "arm64").split("/")[0]
        != arguments["TARGETARCH"]
    ):
        raise Unbuildable(f"--platform={wanted} needs an engine of that kind, and this one is {ours}")
    if not re.fullmatch(r"[0-7]{0,4}", expand(instruction.flag("chmod"), anything)):
        raise Unbuildable("--chmod takes an octal mode, such as 755")
    for mount in mounts_of(instruction, anything):
        if mount["type"] not in ("bind", "cache", "tmpfs") or (mount["type"] == "cache" and "from" in mount):
            reason = ": a build gets no secrets" * (mount["type"] in ("secret", "ssh"))
            raise Unbuildable(
                f"--mount=type={mount['type']}{' with from' * ('from' in mount)} is not supported{reason}"
            )
        if mount.get("target", "/") == "/":
            raise Unbuildable("--mount needs a target other than /")
    if keyword in ("ENV", "LABEL"):
        for _, value in instruction.pairs():
            expand(value, anything)
    if keyword in ("WORKDIR", "USER", "ARG"):
        expand(instruction.rest, anything)
    if keyword in ("COPY", "ADD"):
        for heredoc in (each for each in instruction.heredocs if each.expands):
            expand(heredoc.text, anything, is_heredoc=True)
        for word in () if instruction.flag("from") else instruction.words[:-1]:
            if not (
                re.search(r"[$*?\[]|<<|://|git@", word) or os.path.lexists(folder / clean(expand(word, {})))
            ):
                raise Unbuildable(f"there is no {word}")
        if len(words := [expand(word, anything) for word in instruction.words]) < 2:
            raise Unbuildable("it needs a source and a destination")
        if keyword == "ADD" and any(
            re.match(r"git@|(git|ssh)://|https?://.*\.git(#|$)", word) for word in words
        ):
            raise Unbuildable("ADD of a git repository is not supported: use RUN git clone")
