import os
import runpy
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, configuration, settings

from keyless_gateway.audit.chain import public_pem
from tests.support.logs import SIGNER, add, add_many, log_at
from tests.support.matrix import HAS_LIMITS, VARIABLES

GUARD = Path(__file__).parent / "support" / "guard"

configuration.set_hypothesis_home_dir(Path(tempfile.gettempdir(), f"keyless-hypothesis-{os.getuid()}"))
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.update(VARIABLES)
runpy.run_path(str(GUARD / "sitecustomize.py"))


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """Each test has its own state and settings, and fails if anything in it reaches beyond loopback."""
    folder = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(
            ("KEYLESS_", "ANTHROPIC_", "CLAUDE_", "OPENAI_", "GEMINI_", "AWS_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KEYLESS_STATE_DIR", str(folder / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.setenv("KEYLESS_PERSONAL", "false")
    monkeypatch.setenv("PYTHONPATH", str(GUARD))
    monkeypatch.setenv("TEST_STRAY_TRAFFIC", str(stray := folder / "stray"))
    yield folder
    assert not stray.exists(), stray.read_text()


@pytest.fixture(scope="session")
def million(tmp_path_factory):
    """A log of a million records, to 100,000 hosts, whose first request never ends."""
    folder = tmp_path_factory.mktemp("million")
    with closing(log_at(folder / "log")) as log:
        add(log, record="begin")
        add_many(log, 1_000_000, hosts=100_000)
    (folder / "key").write_text(public_pem(SIGNER.public_key()))
    yield SimpleNamespace(path=folder / "log", key=folder / "key")
    (folder / "log").unlink()


def pytest_collection_modifyitems(config, items):
    """CI runs all but `compose`. Where limits cannot be enforced, one test shows that a start is refused."""
    absent = {
        "limits": not HAS_LIMITS,
        **{name: not os.environ.get(f"TEST_{name.upper()}") for name in ("own_engine", "compose")},
    }
    if unfit := [item for item in items if any(absent.get(mark.name) for mark in item.iter_markers())]:
        config.hook.pytest_deselected(items=unfit)
        items[:] = [item for item in items if item not in unfit]
