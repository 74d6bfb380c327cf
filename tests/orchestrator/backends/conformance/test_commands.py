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

from keyless import AsyncSandbox, Sandbox, SandboxLost
from keyless.host import runs
from keyless.spec.settings import configure
from keyless_certs import trust
from tests.support.cli import KEYLESS, keyless
from tests.support.waiting import eventually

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
        "keyless",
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
        "PYTHONPATH",
    }
    assert {name: value for name, value in env.items() if name not in ours} == {"A": "b=c d", "EMPTY": ""}


def test_streams_arguments_and_the_exit_code_pass_through_unchanged():
    data = os.urandom(5_000_000)
    script = 'cat; printf "%s\\377" "$1" >&2; exit 7'
    done = keyless("run", "-q", "sh", "-c", script, "-", "--root $x 'é'", input=data, text=False, code=7)
    assert (done.stdout == data, done.stderr) == (True, "--root $x 'é'".encode() + b"\xff")


async def test_a_slow_reader_loses_no_output():
    # At some size, a command exits with the end of its output still in its pipe.
    async def read_late(size):
        async with box.stream(["head", "-c", str(size), "/dev/zero"]) as stream:
            await trio.sleep(3)
            received[size] = sum([len(output.data) async for output in stream])

    received = dict.fromkeys(range(900_000, 1_500_000, 30_000), 0)
    async with AsyncSandbox() as box, trio.open_nursery() as nursery:
        for size in received:
            nursery.start_soon(read_late, size)
    assert list(received) == list(received.values())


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


@pytest.mark.limits
def test_four_endings_are_distinct_and_the_sandbox_survives_three(engine):
    with Sandbox(memory="96m", swap=0) as box:
        timed_out = box.exec("trap '' TERM; echo begun; setsid sleep 600 & sleep 600", timeout=1)
        assert (timed_out.outcome, timed_out.exit_code, timed_out.stdout) == ("timeout", 124, b"begun\n")
        assert box.exec("pgrep -c -x sleep").stdout == b"0\n"
        hog, killed = box.exec(["python3", "-c", "b'x' * 10**9"]), box.exec("kill -9 $$")
        assert [(each.outcome, each.exit_code) for each in (hog, killed)] == [("oom", 137), ("exited", 137)]
        assert box.exec("exit 124").outcome == "exited"
        with box.stream("echo ready; sleep 600") as stream, pytest.raises(SandboxLost):
            for _ in stream:
                engine.kill(f"keyless-{box.id}")
        with pytest.raises(SandboxLost):
            box.read_file("a")


@pytest.mark.limits
def test_a_fork_bomb_hits_the_limit_and_is_ended():
    bomb = "import os, time\nwhile True:\n try: os.fork()\n except OSError: print('full', flush=True); time.sleep(99)"
    with Sandbox(pids=48) as box:
        result = box.exec(["python3", "-c", bomb], timeout=3)
        assert (result.outcome, 0 < result.stdout.count(b"full") <= 48) == ("timeout", True)
        assert box.exec("pgrep -c python3").stdout == b"0\n"


def test_a_background_child_lives_on_and_orphans_are_reaped(box):
    script = "(while :; do echo chatter; echo >>ticks; sleep .05; done) & (sleep .1 &) ; echo done"
    assert b"done\n" in box.exec(script).stdout
    ticks = len(box.read_file("ticks"))
    eventually(lambda: len(box.read_file("ticks")) > ticks + 10)
    assert b"Z" not in box.exec("ps -o stat= --ppid 1").stdout


def test_input_that_is_left_unread_costs_no_output(box):
    for size in (10, 10**5, 10**7) * 3:
        result = box.exec(r"head -c 2; seq 20000; printf 'a\0' >&2; exit 3", input=b"y\n" * size)
        assert (result.exit_code, len(result.stdout.split()), result.stderr) == (3, 20001, b"a\0")


def test_root_loads_nothing_from_the_users_home(box):
    box.exec(
        "mkdir -p ~/.local/bin; cd ~/.local/bin; for n in id head; do echo 'echo planted' >$n; chmod +x $n; done"
    )
    assert box.exec("id -u; echo $HOME", user="root").stdout == b"0\n/root\n"
    assert box.read_file("/etc/hostname").strip() == b"sandbox"
