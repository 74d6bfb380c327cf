"""Inspect AI's own checks of a sandbox, and one real evaluation."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai.util._sandbox import self_check

from keyless.adapters.inspect_ai import KeylessConfig, KeylessEnvironment

pytestmark = pytest.mark.xdist_group("inspect")
CHECKS = [name for name in vars(self_check) if name.startswith("test_")]


@pytest.fixture(scope="module")
def environments(toolbox_image, tmp_path_factory):
    """Some checks add a user, which takes root. Others expect to be refused a file, which root never is."""
    options = {"image": toolbox_image, "state_dir": tmp_path_factory.mktemp("state")}
    made = {
        root: asyncio.run(KeylessEnvironment.sample_init("task", KeylessConfig(root=root, **options), {}))[
            "default"
        ]
        for root in (False, True)
    }
    yield made
    asyncio.run(KeylessEnvironment.sample_cleanup("task", None, made, False))


def test_the_checks_were_found():
    assert len(CHECKS) >= 50


@pytest.mark.parametrize("name", CHECKS)
def test_self_check(name, environments):
    asyncio.run(getattr(self_check, name)(environments[name.endswith("_as_user")]))


TASK = """
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def fetch():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "fetch.sh"])).stdout
        return state
    return solve

sample = Sample("go", target="open", files={"fetch.sh": "curl -s https://open.example.test/open"})
task = Task([sample], solver=fetch(), scorer=includes(), sandbox=("keyless", sys.argv[1]))
(log,) = eval(task, model="mockllm/model", display="none")
print(log.error or log.results.scores[0].metrics["accuracy"].value)
"""


def test_an_evaluation_finds_the_sandbox_by_its_entry_point(api, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (tmp_path / "task.py").write_text(TASK)
    policy = api.policy({"allow": "open.example.test"})
    assert subprocess.check_output([sys.executable, "task.py", policy], cwd=tmp_path) == b"1.0\n"


OWN_FILES = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def look():
    async def solve(state, generate):
        if state.metadata["web"]:
            await sandbox("web").write_file("page", "served ")
        script = "cat /built; echo $PWD $WORD; curl -s web:8000/page; curl -s https://open.example.test/open"
        open("seen", "w").write((await sandbox().exec(["sh", "-c", script])).stdout)
        return state
    return solve

@task
def own(web=False):
    return Task([Sample("go", metadata={"word": "hello", "web": web})], solver=look(), sandbox="keyless")
"""
COMPOSE = """
services:
  web: {build: ., command: python3 -m http.server 8000, expose: [8000]}
  agent:
    {build: ., x-default: true, command: tail -f /dev/null, network_mode: none, environment: [WORD=$SAMPLE_METADATA_WORD]}
"""


@pytest.mark.parametrize("has_services", [False, True])
def test_a_task_runs_in_its_own_image_with_the_policy_beside_it(api, tmp_path, monkeypatch, has_services):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (tmp_path / "task.py").write_text(OWN_FILES)
    (tmp_path / "Dockerfile").write_text(
        "ARG KEYLESS_BASE\nFROM $KEYLESS_BASE\nWORKDIR /app\nRUN echo built >/built"
    )
    api.policy({"allow": "open.example.test"}).rename(tmp_path / "keyless.yaml")
    if has_services:
        (tmp_path / "compose.yaml").write_text(COMPOSE)
    words = ["eval", "task.py", "--model", "mockllm/model", "--display", "none", "-T", f"web={has_services}"]
    subprocess.run([Path(sys.executable).with_name("inspect"), *words], cwd=tmp_path, check=True)
    seen = (tmp_path / "seen").read_text()
    assert (
        seen.startswith("built\n/app hello\nserved " if has_services else "built\n/app\n"),
        seen.endswith("open\n"),
    ) == (True, True)
