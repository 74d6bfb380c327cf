"""The images that tests need from the network. `make test` builds them first, so that no test does."""

from contextlib import closing

import trio

from keyless.engines.engine import Engine
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.images.progress import Progress
from keyless.library.options import make_plan
from keyless.settings import configure

AGENTS = ("claude-code", "codex", "gemini")
CLIENTS = recipes.apt_step(
    "test-clients",
    "the tests' clients",
    """
    apt_install adduser busybox-static default-jdk-headless postgresql-client
    pip install --quiet --no-cache-dir --root-user-action=ignore \\
        anthropic boto3 grpcio httpx openai requests uv websockets
    """,
)
# Run in containers on the host's loopback, so that no server is installed on a developer's machine.
SERVERS = recipes.apt_step(
    "test-servers",
    "the tests' servers",
    "apt_install chromium chromium-driver docker-registry fonts-dejavu-core nginx-light openssh-server squid-openssl",
)


async def build(step=CLIENTS, recipe=None):
    settings = configure().settings
    with closing(await Engine.connect()) as engine:
        recipe = recipe or recipes.Recipe(settings.base_image, (*recipes.DEFAULT, step))
        return await Builder(engine, settings, Progress()).build(recipe)


async def build_all():
    plans = [make_plan(None, {"agent": name}) for name in AGENTS]
    plans.append(make_plan(None, {"from": configure().settings.base_image}))
    await build(CLIENTS)
    await build(SERVERS)
    for plan in plans:
        await build(recipe=recipes.for_sandbox(plan.settings, plan.agent))


if __name__ == "__main__":
    trio.run(build_all)
