import pytest

from keyless.spec.errors import UsageError
from keyless.spec.settings import config_file, configure
from keyless_policies.load import load_policy
from keyless_policies.model import Setting


def test_flags_win_over_the_policy_then_variables_then_the_file(monkeypatch):
    config_file().parent.mkdir(parents=True)
    config_file().write_text("memory: 1g\npids: 10\ncpus: 1\nroot: true\nenv: {A: file, B: file}\n")
    monkeypatch.setenv("KEYLESS_PIDS", "20")
    monkeypatch.setenv("KEYLESS_MEMORY", "2g")
    policy = load_policy({"sandbox": {"memory": "3 GiB", "timeout": "2m"}})
    made = configure(
        policy.sandbox, {"timeout": Setting("5", "--timeout"), "env": Setting(["B=a=b"], "--env")}
    )
    settings = made.settings
    assert (settings.cpus, settings.pids, settings.memory, settings.timeout) == (1, 20, 3 * 1024**3, 5)
    assert settings.env == {"A": "file", "B": "a=b"}
    assert (made.origins["root"], made.origins["pids"]) == (f"{config_file()}:4", "KEYLESS_PIDS")


@pytest.mark.parametrize(
    "name", ["NET_ADMIN", "cap_sys_admin", "SYS_MODULE", "DAC_READ_SEARCH", "ALL", "BPF"]
)
def test_a_capability_that_would_undo_a_promise_is_refused(name):
    with pytest.raises(UsageError, match=r"--cap: .* would let the sandbox out"):
        configure(None, {"cap": Setting([name], "--cap")})


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("KEYLESS_MEMORY", "lots")
    with pytest.raises(UsageError, match="KEYLESS_MEMORY: 'lots' is not a size"):
        configure()
