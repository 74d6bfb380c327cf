import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keyless import ContainerProvider
from tests.support.cli import KEYLESS, json_lines, keyless
from tests.support.pki import HOST, KEY
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("named_removed")


def test_a_named_sandbox_from_up_to_rm(policy, engine, tmp_path):
    def up(*flags, **options):
        return keyless("up", "my box", "-p", policy, *flags, env={"TOKEN": KEY}, **options)

    def shell(script, **options):
        return keyless("exec", "my box", "--", "sh", "-c", script, **options).stdout

    (tmp_path / "seed").mkdir()
    (tmp_path / "seed" / "file").write_text("seed\n")
    flags = ["--copy", tmp_path / "seed", "--setup", "echo >>starts"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: up(*flags), range(2)))
    assert "another `memory`" in up(*flags, "--memory", "1g", code=2).stderr
    placeholder = shell("echo $TOKEN; cat >>file; exit 3", input="edit\n", code=3)
    assert shell(f'curl -sH "Authorization: $TOKEN" https://{HOST}/') == "hello\n"
    (running,) = json_lines("ps", "--json")
    assert (running["name"], running["state"], running["policy"]) == ("my box", "running", str(policy))
    assert json_lines("log", "--json")[-1]["sandbox"] == "my box"
    keyless("stop", "my box")
    assert engine.containers(all=True, filters={"name": running["run"]}) == []
    assert "stopped" in keyless("ps").stdout
    assert "not running" in keyless("exec", "my box", "true", code=125).stderr
    up(*flags)
    assert shell("echo $TOKEN; cat file; wc -l <starts") == f"{placeholder}seed\nedit\n2\n"
    keyless("rm", "my box")
    assert (json_lines("ps", "--json"), engine.volumes({"name": running["volume"]})["Volumes"]) == ([], [])
    assert "no sandbox named" in keyless("rm", "my box", code=2).stderr


def test_a_failed_first_start_leaves_nothing():
    assert "UNSET is not set" in keyless("up", "a", "--secret", "UNSET=a.test", code=2).stderr
    assert (
        "exited with 3:\nkeyless: oops" in keyless("up", "a", "--setup", "echo oops; exit 3", code=2).stderr
    )
    assert json_lines("ps", "--json") == []


def test_exec_streams_times_out_forwards_signals_and_ends_with_its_client():
    keyless("up", "a")
    data = os.urandom(3_000_000)
    assert keyless("exec", "a", "cat", input=data, text=False).stdout == data
    keyless("exec", "a", "--timeout", "1", "--", "sleep", "600", code=124)
    assert (
        keyless("exec", "a", "-e", "A=1", "-w", "/tmp", "--", "sh", "-c", "echo $A $PWD").stdout == "1 /tmp\n"
    )
    for number, code in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        command = [KEYLESS, "exec", "a", "--", "sh", "-c", "echo ready; exec sleep 600"]
        with (
            Path("/dev/zero").open() as endless,
            subprocess.Popen(command, stdin=endless, stdout=subprocess.PIPE) as client,
        ):
            client.stdout.readline()
            client.send_signal(number)
            assert client.wait(60) == code
        eventually(lambda: keyless("exec", "a", "--", "sh", "-c", "pgrep -cx sleep; :").stdout == "0\n")


def test_cp_copies_both_ways_and_guards_real_values(policy, tmp_path):
    keyless("up", "a", "-p", policy, env={"TOKEN": KEY})
    (tmp_path / ".env").write_text(f"K={KEY}\n")
    keyless("cp", ".env", "a:config/env", cwd=tmp_path)
    keyless("exec", "a", "--", "sh", "-c", 'grep -qx "K=$TOKEN" config/env && echo more >>config/env')
    assert "holds a real value" in keyless("cp", "a:config/env", ".env", cwd=tmp_path).stderr
    assert (tmp_path / ".env").read_text() == f"K={KEY}\n"
    keyless("cp", "a:config", ".", cwd=tmp_path)
    assert (tmp_path / "config" / "env").read_text().endswith("more\n")
    assert "No such file" in keyless("cp", "a:missing", ".", code=2).stderr
    assert "exactly one side" in keyless("cp", "x", "y", code=2).stderr


def test_a_second_process_shares_a_sandbox_whatever_the_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KEYLESS_STATE_DIR", str(tmp_path / ("long" * 30)))
    (provider := ContainerProvider()).acquire("a").write_file("/tmp/mark", "first")
    program = "import keyless as k; p = k.ContainerProvider(); print(p.acquire('a').read_file('/tmp/mark')); p.destroy('a')"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"b'first'\n"
    provider.destroy("a")


def test_preflight_says_what_is_wrong(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", "unix:///nonexistent")
        assert "no container engine answers" in ContainerProvider(backend="docker").preflight()[0]


def test_a_detached_owner_says_why_it_kept_its_policy(policy):
    keyless("up", "a", "-p", policy, env={"TOKEN": KEY})
    policy.write_text("alow: []")
    eventually(lambda: "did you mean allow" in keyless("exec", "a", "true").stderr)
