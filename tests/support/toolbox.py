"""An image with further real clients. `make test` builds it first, so that no test needs the network."""

from contextlib import closing

import trio

from keyless.engines.engine import Engine
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.images.progress import Progress
from keyless.settings import configure

CLIENTS = recipes.apt_step(
    "test-clients",
    "the tests' clients",
    """
    apt_install adduser default-jdk-headless
    pip install --quiet --no-cache-dir --root-user-action=ignore requests httpx uv websockets
    """,
)


async def build():
    with closing(await Engine.connect()) as engine:
        return await Builder(engine, configure().settings, Progress()).build([*recipes.DEFAULT, CLIENTS])


if __name__ == "__main__":
    trio.run(build)
