"""Inspect AI's own checks of a sandbox, and one real evaluation."""

import asyncio
import subprocess
import sys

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
