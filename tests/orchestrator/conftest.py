"""Many of these tests need a real engine. Without one they fail: they never skip."""

import json
import os
import subprocess
import time
from contextlib import closing, suppress
from uuid import uuid4

import pytest
import trio

from keyless import ContainerProvider, Sandbox
from keyless.backends.docker.clients import open_client
from tests.support import toolbox
from tests.support.api import running_api
from tests.support.cli import KEYLESS, keyless
from tests.support.folders import give_away, sh
from tests.support.matrix import BACKEND
from tests.support.pki import HOST, KEY


@pytest.fixture(scope="session")
def engine():
    with closing(open_client(BACKEND)[0]) as api:
        yield api


@pytest.fixture(scope="session")
def toolbox_image():
    return trio.run(toolbox.build)


@pytest.fixture(scope="session")
def development_image():
    return trio.run(toolbox.build, None, toolbox.development())


@pytest.fixture
def api(tmp_path):
    with running_api(tmp_path) as api:
        yield api


@pytest.fixture
def policy(api):
    return api.policy({"secrets": {"TOKEN": {"to": [HOST]}}, "allow": ["open.example.test"]})


@pytest.fixture
def shell(policy):
    """Runs a script in a sandbox that has TOKEN brokered toward the test API."""

    def shell(script, *flags, env=None, **options):
        return keyless(
            "run",
            "-p",
            policy,
            *flags,
            "--",
            "sh",
            "-ec",
            script,
            env={"TOKEN": KEY, **(env or {})},
            **options,
        )

    return shell


@pytest.fixture
def box(policy):
    with Sandbox(policy, environ={"TOKEN": KEY}) as box:
        yield box


@pytest.fixture
def named_removed(isolated):
    yield
    for record in isolated.glob("state/sandboxes/*/record.json"):
        ContainerProvider().destroy(json.loads(record.read_text())["name"], force=True)


class Owner(subprocess.Popen):
    """A `keyless run` that goes on while the test looks at it."""

    def __init__(self, engine, args):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__(
            [KEYLESS, "run", *map(str, args)], env={**os.environ, "TOKEN": KEY}, text=True, **pipes
        )
        self.engine = engine

    def containers(self, running=False):
        ours = self.engine.containers(all=not running, filters={"label": "keyless.owner"})
        return {
            c["Labels"]["keyless.role"]: c["Id"]
            for c in ours
            if c["Labels"]["keyless.owner"].startswith(f"{self.pid}-")
        }

    def wait_until_nothing_is_left(self):
        deadline = time.monotonic() + 60
        while left := self.containers():
            assert time.monotonic() < deadline, left
            time.sleep(0.1)


@pytest.fixture
def background(engine, policy):
    """Starts a script, and returns once it has printed "ready"."""
    owners = []

    def start(script, *flags):
        owners.append(owner := Owner(engine, ["-p", policy, *flags, "--", "sh", "-c", script]))
        assert owner.stdout.readline() == "ready\n", owner.stderr.read()
        return owner

    yield start
    for owner in owners:
        with suppress(BrokenPipeError), owner:
            owner.kill()


@pytest.fixture
def project(tmp_path):
    subprocess.run(["git", "init", "-q", folder := tmp_path / "project"], check=True)
    (folder / "code").write_text("one\n")
    give_away(folder)
    return folder


@pytest.fixture
def repository(tmp_path, monkeypatch, named_removed):
    """The working folder, with one commit. Its user is `me`."""
    (settings := tmp_path / "gitconfig").write_text(
        "[user]\nname = me\nemail = me@example.test\n[safe]\ndirectory = *\n[init]\ndefaultBranch = main\n"
        '[protocol "file"]\nallow = always\n'
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    (folder := tmp_path / "work" / "project").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TEST_FOLDER", str(folder.parent))
    sh("git init -q; mkdir old; echo one | tee code gone old/file; git add .; git commit -qm one")
    return folder


@pytest.fixture
def unique(engine):
    """A word to put in whatever a test builds, by which that is removed afterwards."""
    yield (word := f"t{uuid4().hex[:12]}")
    for image in sorted(engine.images(), key=lambda image: -image["Created"]):
        if word in str([image["RepoTags"], image["Labels"]]):
            with suppress(Exception):
                engine.remove_image(image["Id"], force=True)


@pytest.fixture
def context(tmp_path, unique):
    (folder := tmp_path / unique).mkdir()
    return folder
