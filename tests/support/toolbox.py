"""The images that tests need from the network. `make test` builds them first, so that no test does."""

import os
import subprocess
import tempfile
from pathlib import Path

import trio

from keyless import backends
from keyless.backends.docker.clients import open_client
from keyless.host.progress import Progress
from keyless.images import base, recipes
from keyless.images.builder import Builder
from keyless.library.options import make_plan
from keyless.spec.recipe import Recipe
from keyless.spec.settings import configure
from tests.support.matrix import BACKEND, IS_PODMAN

EXAMPLE = Path(__file__).parents[2] / "examples/tasks/fix-a-bug/environment/Dockerfile"
AGENTS = ("claude-code", "codex", "gemini", "opencode")
CLIENTS = recipes.apt_step(
    "test-clients",
    "the tests' clients",
    """
    apt_install adduser busybox-static default-jdk-headless postgresql-client
    pip install --quiet --no-cache-dir --root-user-action=ignore \\
        anthropic boto3 grpcio httpx openai requests websockets
    """,
)
# Run in containers on the host's loopback, so that no server is installed on a developer's machine.
SERVERS = recipes.apt_step(
    "test-servers",
    "the tests' servers",
    "apt_install chromium chromium-driver docker-registry fonts-dejavu-core nginx-light openssh-server squid-openssl",
)
DEVELOPMENT = recipes.apt_step(
    "test-development",
    "a developer's tools",
    """
    apt_install chromium-headless-shell postgresql
    pip install --quiet --no-cache-dir --root-user-action=ignore --ignore-installed httplib2 mcp psycopg pytest
    npm install --global --prefix /usr/local --cache /tmp/npm --no-fund --loglevel error vite@8
    """,
)


async def build(step=CLIENTS, recipe=None, backend=BACKEND):
    settings = configure().settings
    async with backends.connect(settings, backend) as connected:
        recipe = recipe or Recipe(settings.base_image, (*recipes.DEFAULT, step))
        return await Builder(connected, settings, os.environ, Progress()).build(recipe)


def development():
    return Recipe(configure().settings.base_image, (*recipes.DEFAULT, SERVERS, DEVELOPMENT))


async def build_all():
    settings = configure().settings
    plans = [
        *(make_plan(None, {"agent": name}) for name in AGENTS),
        make_plan(None, {"from": settings.base_image}),
    ]
    wanted = [recipes.sidecar(settings), Recipe(settings.base_image, (*recipes.DEFAULT, CLIENTS))]
    wanted += [recipes.for_sandbox(plan.settings, plan.agent) for plan in plans]
    await build(recipe=development(), backend="docker")
    async with backends.connect(settings, "docker") as docker:
        builder = Builder(docker, settings, os.environ, Progress(), is_private=lambda path: False)
        await builder.build(Recipe(EXAMPLE, (recipes.BASICS, *recipes.agent_steps(plans[0].agent))))
        return [
            base.BOOTSTRAPPED_IMAGE,
            *{layer.reference for recipe in wanted for layer in await builder.layers(recipe)},
        ]


def copy_to_podman(names):
    """Quicker than building them all again. The tests of images build on each engine."""
    docker, podman = open_client("docker")[0], open_client("podman")[0]
    ids = {name: found[0]["Id"] for name in names if (found := docker.images(name))}
    there = {
        (tag.split("/", 1)[1], image["Id"]) for image in podman.images() for tag in image["RepoTags"] or ()
    }
    if missing := [name for name, image_id in ids.items() if (name, image_id) not in there]:
        url = f"{docker.base_url}/images/get"
        with (
            docker.get(url, params={"names": missing}, stream=True) as archive,
            tempfile.NamedTemporaryFile() as file,
        ):
            file.writelines(archive.iter_content(1024**2))
            file.flush()
            subprocess.run(["podman", "load", "-q", "-i", file.name], check=True)


if __name__ == "__main__":
    built = trio.run(build_all)
    if IS_PODMAN:
        copy_to_podman(built)
