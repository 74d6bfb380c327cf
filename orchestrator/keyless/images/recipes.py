"""What goes into the images that keyless builds."""

import shlex
from pathlib import Path

from keyless.guest import runtime
from keyless.spec.agent import Agent
from keyless.spec.errors import UsageError
from keyless.spec.recipe import BuildStep, Recipe
from keyless.spec.settings import Settings

_SCRIPTS = Path(__file__).with_name("scripts")
# A mount's owner may stand in for the user, and is in its group.
_INSTALL = """
export HOME=/home/sandbox PATH=/home/sandbox/.local/bin:$PATH NPM_CONFIG_PREFIX=/home/sandbox/.local
export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore PIP_NO_CACHE_DIR=1
mkdir -p "$HOME" && cd "$HOME"
/bin/sh -ec {}
find "$HOME" ! -user 10001 -exec chown -h 10001:10001 {{}} +
find "$HOME" ! -type l ! -path "$HOME/.ssh*" ! -perm -g+rw -exec chmod g+rwX {{}} +
"""


def apt_step(name: str, title: str, script: str, borrowed: str | None = None) -> BuildStep:
    """A step whose script can call `apt_install`."""
    return BuildStep(name, title, _scripts("apt") + script, borrowed)


def _scripts(*names: str) -> str:
    return "".join((_SCRIPTS / f"{name}.sh").read_text() for name in names)


DEFAULT = (
    apt_step("tools", "git, Python and a compiler", _scripts("tools", "user")),
    BuildStep("installers", "uv", _scripts("installers")),
    BuildStep("node", "Node and npm", _scripts("node")),
    BuildStep("pnpm", "pnpm", _scripts("pnpm")),
)
SIDECAR = apt_step("sidecar", "the sidecar", _scripts("sidecar"))
BASICS = apt_step("basics", "the user, git and Node", _scripts("basics", "user"), borrowed="/opt/node")


def default(settings: Settings) -> Recipe:
    return Recipe(settings.base_image, DEFAULT)


def sidecar(settings: Settings) -> Recipe:
    """It also holds the guest's runtime."""
    program = {each.name: each.read_text() for each in runtime.PROGRAM.glob("*.py")}
    files = {f"{runtime.FOLDER}/keyless_guest": program}
    return Recipe(
        settings.base_image, (SIDECAR, BuildStep("guest", "the guest", _scripts("guest"), None, files, False))
    )


def agent_steps(agent: Agent | None) -> list[BuildStep]:
    return [_install("agent", agent.name, command) for command in agent.install] if agent else []


def for_sandbox(settings: Settings, agent: Agent | None) -> Recipe:
    installs = [_install("install", f"`{command}`", command) for command in settings.install]
    if settings.image:
        return Recipe(settings.image, tuple(installs))
    if settings.dockerfile:
        if installs:
            raise UsageError("`install` does not go with a Dockerfile: add the commands to it as RUN lines")
        path = settings.dockerfile / "Dockerfile" if settings.dockerfile.is_dir() else settings.dockerfile
        return Recipe(path, (BASICS, *agent_steps(agent)))
    start = (BASICS,) if settings.base else DEFAULT
    return Recipe(settings.base or settings.base_image, (*start, *agent_steps(agent), *installs))


def _install(name: str, title: str, command: str) -> BuildStep:
    return BuildStep(name, title, _INSTALL.format(shlex.quote(command)))
