import pytest

from keyless import EngineError
from keyless.backends.docker import confinement
from keyless.spec.settings import configure


@pytest.mark.parametrize(
    ("dropped", "words"),
    [("Memory", "--memory 0"), ("PidsLimit", "--pids 0"), ("NetworkMode", "did not confine")],
)
def test_what_the_engine_did_not_apply_stops_the_start(dropped, words):
    wanted = confinement.host_config(configure().settings, "sidecar", {"NCPU": 1}, 0, lets_sudo=False)
    assert wanted["NanoCpus"] == 10**9
    confinement.check_applied(wanted, wanted, "sidecar")
    with pytest.raises(EngineError, match=words):
        confinement.check_applied(wanted, {**wanted, dropped: None}, "sidecar")
