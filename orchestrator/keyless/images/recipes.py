"""What goes into the images that keyless builds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_SCRIPTS = Path(__file__).with_name("scripts")


@dataclass(frozen=True)
class Step:
    """A shell script that runs as root on one image, and whose result is the next."""

    name: str
    title: str
    script: str
    env: Mapping[str, str] = field(default_factory=dict)  # set in the image


def apt_step(name: str, title: str, script: str) -> Step:
    """A step whose script can call `apt_install`."""
    return Step(name, title, (_SCRIPTS / "apt.sh").read_text() + script)


def _step(name: str, title: str) -> Step:
    return apt_step(name, title, (_SCRIPTS / f"{name}.sh").read_text())


SIDECAR = (_step("sidecar", "the sidecar"),)
DEFAULT = (_step("tools", "git, curl and Python"), _step("node", "Node, npm and pnpm"))
