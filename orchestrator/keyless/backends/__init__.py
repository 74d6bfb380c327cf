"""The only code that knows an engine. `seam.py` says what the rest may ask of one."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from keyless.spec.settings import Settings

if TYPE_CHECKING:
    from keyless.backends.seam import Backend

LOCAL = "unsafe-local"
# What the programs that we start need, to find an engine. None of the user's secrets is among it.
_HELPER_VARIABLES = (
    "DOCKER_",
    "CONTAINER",
    "HOME",
    "USER",
    "PATH",
    "XDG_",
    "DBUS_",
    "SSH_AUTH_SOCK",
    "PYTHON",
    "LD_LIBRARY_PATH",
)


def helper_environment(*more: str) -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper().startswith((*_HELPER_VARIABLES, *more))
    }


def chosen(settings: Settings) -> str:
    has_docker = (
        os.environ.get("DOCKER_HOST") or shutil.which("docker") or Path("/var/run/docker.sock").exists()
    )
    return settings.backend or ("podman" if not has_docker and shutil.which("podman") else "docker")


@asynccontextmanager
async def connect(settings: Settings, name: str | None = None) -> AsyncIterator["Backend"]:
    """Each is imported only when it is used, as that takes time."""
    if (name := name or chosen(settings)) == LOCAL:
        from keyless.backends.local.backend import LocalBackend

        yield LocalBackend()
        return
    from keyless.backends.docker.backend import DockerBackend
    from keyless.backends.docker.engine import Engine

    with closing(await Engine.connect(name, settings.runtime)) as engine:
        yield DockerBackend(engine)
