from pathlib import Path

import pytest

from keyless import ContainerProvider, Sandbox
from keyless.backends.local.places import Places
from keyless.testing import ProviderConformance
from tests.support.cli import keyless
from tests.support.pki import HOST, KEY
from tests.support.terminal import in_terminal
from tests.support.waiting import eventually

LOCAL = ["--backend", "unsafe-local"]


class TestLocalProvider(ProviderConformance):
    scratch = "/logs"  # its /tmp is the host's

    @pytest.fixture
    def provider(self):
        return ContainerProvider(backend="unsafe-local")


def test_keys_are_brokered_and_every_run_warns(shell, api, tmp_path):
    api.add_repository("acme/private")
    script = (
        f"git clone -q https://{HOST}/acme/private; cat private/README; env; touch {tmp_path}/on-the-host"
    )
    done = shell(script, "-q", *LOCAL, env={"PRIVATE": "1"})
    assert (done.stdout.split()[0], KEY in done.stdout, "PRIVATE=" in done.stdout) == (
        "private",
        False,
        False,
    )
    assert (set(api.credentials()), (tmp_path / "on-the-host").exists()) == ({f"x-access-token:{KEY}"}, True)
    assert ("WARNING: there is no sandbox" in done.stderr, "partial" in keyless("log").stderr) == (True, True)


def test_it_is_never_a_fallback_nor_a_policys_choice(tmp_path):
    keyless(
        "run",
        "touch",
        tmp_path / "ran",
        env={"DOCKER_HOST": "unix:///nonexistent", "KEYLESS_BACKEND": ""},
        code=125,
    )
    (tmp_path / "p.yaml").write_text("sandbox: {backend: unsafe-local}")
    assert (
        "cannot turn the sandbox off"
        in keyless("run", "-p", tmp_path / "p.yaml", "touch", tmp_path / "ran", code=125).stderr
    )
    assert not (tmp_path / "ran").exists()


def test_a_background_child_does_not_hold_a_call_and_ends_with_the_sandbox():
    with Sandbox(backend="unsafe-local") as box:
        pid = int(box.exec("(sleep 1; echo late; echo late; touch wrote; sleep 600) & echo $!").stdout)
        eventually(lambda: box.list_dir() == ["wrote"])
    eventually(lambda: not Path(f"/proc/{pid}/cwd").exists())


def test_without_namespaces_the_workspace_is_a_folder_of_the_hosts(monkeypatch, tmp_path):
    monkeypatch.setattr(Places, "view", lambda self: self.has_view and {"root": "/nonexistent", "binds": {}})
    with Sandbox(backend="unsafe-local", copy_out=tmp_path / "out") as box:
        box.write_file("a", "1")
        assert b"/state/sandboxes/" in box.exec("cp a b; pwd").stdout
    assert (tmp_path / "out" / "b").read_text() == "1"


def test_it_gives_a_terminal():
    with in_terminal("run", *LOCAL, "sh", "-c", "stty size; sleep 600", env={}) as terminal:
        terminal.read_until("40 120")
        terminal.type("\x03")
        assert terminal.process.wait(60) == 130
