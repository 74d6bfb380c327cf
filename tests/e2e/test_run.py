import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios

import pytest
import trio

from keyless import AsyncSandbox, runs
from keyless.settings import configure
from keyless_certs import trust
from tests.support.cli import KEYLESS, json_lines, keyless
from tests.support.matrix import IS_PODMAN

STATUS = "awk '/^(CapEff|CapBnd|NoNewPrivs|Seccomp):/ {print $2}' /proc/self/status"


@pytest.mark.limits
def test_the_default_sandbox_has_no_privileges_an_init_and_limits(background, engine):
    owner = background(f"echo ready; read _; id -u; whoami; {STATUS}; cat /proc/1/comm; pwd; touch a ~/b")
    limits = engine.inspect_container(owner.containers()["sandbox"])["HostConfig"]
    none = "0" * 16
    assert owner.communicate("\n")[0].split() == [
        "10001",
        "sandbox",
        none,
        none,
        "1",
        "2",
        "podman-init" if IS_PODMAN else "docker-init",
        "/workspace",
    ]
    assert (limits["Memory"], limits["PidsLimit"]) == (4 * 1024**3, 1024)
    assert limits["NanoCpus"] == min(2, engine.info()["NCPU"]) * 10**9
    assert (owner.returncode, owner.containers()) == (0, {})


def test_root_and_capabilities_are_exact_announced_and_recorded(tmp_path):
    (policy := tmp_path / "p.yaml").write_text("sandbox:\n  root: true\n")
    assert keyless("run", "--root", "--", "sh", "-c", STATUS).stdout.split()[:2] == ["00000000000000cb"] * 2
    done = keyless("run", "-q", "-p", policy, "--cap", "kill", "--", "sh", "-c", f"id -u; {STATUS}")
    assert done.stdout.split()[:2] == ["0", "00000000000000eb"]
    assert f"(set by {policy}:2)" in done.stderr
    assert "KILL (set by --cap)" in done.stderr
    header = json.loads(runs.find_log(configure().settings, None).read_text().splitlines()[0])
    assert header["privileges"] == [
        {"grant": "root", "origin": f"{policy}:2"},
        {"grant": "KILL", "origin": "--cap"},
    ]


def test_the_environment_holds_nothing_of_the_hosts(tmp_path):
    (tmp_path / "config.json").write_text('{"proxies": {"default": {"httpProxy": "http://127.0.0.1:9"}}}')
    host = {"PRIVATE": "1", "https_proxy": "http://127.0.0.1:9", "DOCKER_CONFIG": str(tmp_path)}
    done = keyless("run", "--env", "A=b=c d", "-e", "EMPTY=", "--", "env", "-0", env=host)
    env = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])
    ours = {
        *trust.VARIABLES,
        "HOME",
        "PATH",
        "LANG",
        "NPM_CONFIG_PREFIX",
        "GIT_CONFIG_SYSTEM",
        "PIP_BREAK_SYSTEM_PACKAGES",
        "HOSTNAME",
        "PWD",
    }
    assert {name: value for name, value in env.items() if name not in ours} == {"A": "b=c d", "EMPTY": ""}


def test_streams_arguments_and_the_exit_code_pass_through_unchanged():
    data = os.urandom(5_000_000)
    script = 'cat; printf "%s\\377" "$1" >&2; exit 7'
    done = keyless("run", "-q", "sh", "-c", script, "-", "--root $x 'é'", input=data, text=False, code=7)
    assert (done.stdout == data, done.stderr) == (True, "--root $x 'é'".encode() + b"\xff")


def test_a_missing_command_exits_with_127():
    done = keyless("run", "--", "nonesuch", code=127)
    assert ("nonesuch: not found" in done.stderr, done.stdout) == (True, "")


async def test_a_slow_reader_loses_no_output():
    # At some size, a command exits with the end of its output still outside the engine's buffers.
    async def read_late(size):
        async with box.stream(["head", "-c", str(size), "/dev/zero"]) as stream:
            await trio.sleep(7)
            received[size] = sum([len(output.data) async for output in stream])

    received = dict.fromkeys(range(1_400_000, 2_300_000, 40_000), 0)
    async with AsyncSandbox() as box, trio.open_nursery() as nursery:
        for size in received:
            nursery.start_soon(read_late, size)
    assert list(received) == list(received.values())


def test_a_closed_stdout_ends_the_command(background):
    owner = background("echo ready; exec yes")
    owner.stdout.close()
    assert owner.wait(60) == 141


def test_a_background_child_does_not_hold_the_run_open():
    assert keyless("run", "--", "sh", "-c", "sleep 600 & echo done").stdout == "done\n"


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_signals_are_forwarded(background, name):
    owner = background(f"trap 'echo caught; exit 9' {name}; echo ready; sleep 600 & wait")
    owner.send_signal(getattr(signal, f"SIG{name}"))
    assert (owner.stdout.readline(), owner.wait(60), owner.containers()) == ("caught\n", 9, {})


def test_the_third_interrupt_ends_a_command_that_ignores_them(background):
    owner = background("trap 'echo ignored' INT; echo ready; while :; do sleep 1; done")
    for _ in range(2):
        owner.send_signal(signal.SIGINT)
        assert owner.stdout.readline() == "ignored\n"
    owner.send_signal(signal.SIGINT)
    assert (owner.wait(60), owner.containers()) == (130, {})


@pytest.mark.limits
def test_a_time_out_out_of_memory_a_kill_and_a_lost_sandbox_are_told_apart(background, engine):
    assert (
        "time-out" in keyless("run", "--timeout", "1", "sh", "-c", "trap '' TERM; sleep 600", code=124).stderr
    )
    hog = ["python3", "-c", "b'x' * 10**9"]
    assert "out of memory" in keyless("run", "--memory", "64m", "--swap", "0", *hog, code=137).stderr
    assert "out of memory" not in keyless("run", "sh", "-c", "kill -9 $$", code=137).stderr
    owner = background("echo ready; sleep 600")
    engine.kill(owner.containers()["sandbox"])
    assert "container is gone" in owner.communicate()[1]
    assert (owner.returncode, owner.containers()) == (125, {})


@pytest.mark.limits
def test_a_time_out_works_at_the_process_limit():
    bomb = "import os\nwhile True:\n try: os.fork()\n except OSError: __import__('time').sleep(.05)"
    keyless("run", "--pids", "40", "--timeout", "2", "python3", "-c", bomb, code=124)


def test_a_terminal_is_given_sized_resized_and_restored():
    def resize(rows, columns):
        fcntl.ioctl(controller, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read_until(marker):
        screen = b""
        while marker not in screen:
            screen += os.read(controller, 1000)
        return screen

    controller, terminal = pty.openpty()
    resize(30, 100)
    before = termios.tcgetattr(terminal)
    script = """stty size; read name; echo "hello $name"
        until [ "$(stty size)" = "40 120" ]; do sleep .1; done; echo resized; exec sleep 600"""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([KEYLESS, "run", "-q", "sh", "-c", script], **streams) as owner:
        assert read_until(b"\n") == b"30 100\r\n"
        os.write(controller, b"you\r")
        read_until(b"hello you")
        resize(40, 120)
        owner.send_signal(signal.SIGWINCH)
        read_until(b"resized")
        os.write(controller, b"\x03")
        assert owner.wait(60) == 130
    assert termios.tcgetattr(terminal) == before
    os.close(controller)
    os.close(terminal)


def test_an_image_without_a_shell_is_explained(engine):
    engine.import_image_from_data(bytes(10240), name := f"keyless-test-empty-{os.getpid()}", "latest")
    try:
        assert "/bin/sh" in keyless("run", "--image", name, "true", code=125).stderr
    finally:
        engine.remove_image(name, force=True)


def test_a_long_temporary_path_and_a_named_log_work(tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    keyless(
        "run", "--audit", "a.jsonl", "curl", "-s", "http://a.test/", env={"TMPDIR": str(folder)}, cwd=tmp_path
    )
    assert json_lines("log", "--json") == json_lines("log", tmp_path / "a.jsonl", "--json") != []
    assert list(folder.iterdir()) == []
