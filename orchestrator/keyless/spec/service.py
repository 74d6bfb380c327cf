"""A companion of a sandbox, such as a database."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keyless.spec.command import shell
from keyless.spec.recipe import Recipe

IDLE = ("sh", "-c", "sleep infinity")


@dataclass(frozen=True)
class Main:
    """For a sandbox that is itself one of a Compose project's services. That gives it its image, variables and command."""

    folder: Path
    name: str  # empty for the one called `default`, or marked `x-default`
    services: Mapping[str, Mapping[str, Any]]  # as in a Compose file, which adds to these
    variables: Mapping[str, str] = field(default_factory=dict)  # for that file
    env: Mapping[str, str] = field(default_factory=dict)  # for both, where ${NAME} is a secret's placeholder
    within: Path | None = None  # a wider folder that its files may name


@dataclass(frozen=True)
class Check:
    """How to tell that it is healthy. With no command, the image's own is used."""

    argv: Sequence[str] | None = None  # empty for none
    timeout: float = 30
    patience: float = 180  # for all the tries

    @classmethod
    def of(cls, test: Sequence[str] | None, timeout: float, patience: float) -> "Check":
        """From a test as engines and Compose write it. Raises ValueError."""
        match test:
            case None | []:
                return cls(None, timeout, patience)
            case ["NONE", *_] | ["CMD", _, *_]:
                return cls(test[1:] if test[0] == "CMD" else (), timeout, patience)
            case ["CMD-SHELL", *words]:
                return cls(shell(" ".join(words)), timeout, patience)
        raise ValueError("a health check's `test` is text, or a list that starts with CMD, CMD-SHELL or NONE")


@dataclass(frozen=True)
class Service:
    name: str
    recipe: Recipe
    aliases: Sequence[str]
    entrypoint: Sequence[str] | None  # None: the image's
    command: Sequence[str] | None
    env: Mapping[str, str]
    user: str
    workdir: str
    check: Check
    ports: frozenset[int]
    needs: Mapping[str, str]  # other services, each with the condition that it must reach first
    restart: str
    capabilities: Sequence[str]
    memory: int
    cpus: float
    volumes: Mapping[str, str]  # by where each is mounted. One with no name is its own
    tmpfs: Sequence[str]
    copies: Mapping[str, Path]  # the host's files and folders, by where each goes
    files: Mapping[str, bytes]
    is_main: bool = False
