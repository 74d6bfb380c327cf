"""How an image is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class BuildStep:
    """A shell script that runs as root on one image, and whose result is the next."""

    name: str
    title: str
    script: str
    borrowed: str | None = None  # a folder that is first copied in from the default image
    files: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # put in first, by folder and name
    is_online: bool = True


@dataclass(frozen=True)
class Recipe:
    base: str | Path  # an image, or a Dockerfile
    steps: tuple[BuildStep, ...] = ()
    is_a_strangers: bool = False  # the choice of its base, as a Dockerfile's always may be
    context: Path | None = None  # for a Dockerfile, in place of its folder
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str = ""  # the stage to build, in place of the last
