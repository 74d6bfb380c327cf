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
