import os
import runpy
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, configuration, settings

GUARD = Path(__file__).parent / "support" / "guard"

configuration.set_hypothesis_home_dir(Path(tempfile.gettempdir(), f"keyless-hypothesis-{os.getuid()}"))
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
runpy.run_path(str(GUARD / "sitecustomize.py"))


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """Each test has its own state and settings, and fails if anything in it reaches beyond loopback."""
    folder = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith("KEYLESS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KEYLESS_STATE_DIR", str(folder / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.setenv("PYTHONPATH", str(GUARD))
    monkeypatch.setenv("TEST_STRAY_TRAFFIC", str(stray := folder / "stray"))
    yield folder
    assert not stray.exists(), stray.read_text()
