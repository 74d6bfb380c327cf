import pytest

from tests.support.cli import json_lines
from tests.support.tasks import write_task


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def trial(tmp_path, out):
    def trial(*flags, code=0, env=None, **files):
        if files:
            write_task(tmp_path / "tasks" / "task", **files)
        results = json_lines("trial", tmp_path / "tasks", "--json", "--out", out, *flags, code=code, env=env)
        return results[0] if files else {result["task"]: result for result in results}

    return trial
