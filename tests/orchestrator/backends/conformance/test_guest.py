"""The guest, against commands that try to do it in, and in images that give it nothing."""

import io
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trio

from keyless import Sandbox, SandboxLost
from keyless.backends import names
from keyless.backends.docker import helpers
from keyless.backends.docker.engine import Engine
from keyless.guest import client
from keyless.host.progress import Progress
from keyless.library.options import make_plan
from keyless.sandbox.opening import open_sandbox
from keyless.spec.command import Capture, Command
from keyless_gateway import Broken
from tests.support.cli import keyless
from tests.support.matrix import BACKEND
from tests.support.waiting import eventually

PRIVILEGES = "grep -E '^(Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp):' /proc/%s/status"
CHATTER = "(while echo chatter && echo chatter >&2; do echo >>%s; sleep .02; done) &"


@contextmanager
def image_of(engine, files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    engine.import_image_from_data(buffer.getvalue(), name := f"keyless-test-{os.urandom(4).hex()}", "latest")
    try:
        yield name
    finally:
        engine.remove_image(name, force=True)


def test_an_image_needs_no_shell_and_no_library(engine, toolbox_image, tmp_path):
    with Sandbox(image=toolbox_image) as box:
        program = box.read_file("/usr/bin/busybox")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a").write_text("copied")
    files = {"cat": program, ".keyless/runtime/keyless": b"planted", "etc/ld.so.preload": b"/nonesuch.so"}
    with image_of(engine, files) as image, Sandbox(image=image, copy=tmp_path / "in") as box:
        box.write_file("b", " and written")
        assert box.exec(["/cat", "a", "b"]).stdout == b"copied and written"
        assert (
            box.exec("true").exit_code,
            box.exec(["/cat", "/proc/self/loginuid"], user="7").exit_code,
        ) == (127, 0)


@pytest.mark.parametrize("options", [{}, {"cap": "kill"}, {"root": True}], ids=str)
def test_the_guest_has_what_a_command_has_and_is_out_of_its_reach(options):
    with Sandbox(**options) as box:
        assert box.exec(PRIVILEGES % 1).stdout == (own := box.exec(PRIVILEGES % "self").stdout)
        assert (b"CapEff:\t" + b"0" * 16 in own) != ("root" in options)
        assert (
            box.exec("ls /proc/self/fd; grep -cE '(SigBlk|SigIgn):.*0{7}$' /proc/self/status").stdout
            == b"0\n1\n2\n3\n2\n"
        )
        attempts = """for attempt in 'cat /proc/1/environ' 'head -c1 /proc/1/mem' 'readlink /proc/1/fd/1' \
            'touch /.keyless/runtime/x' 'mv /.keyless /moved' 'prlimit --pid 1 --fsize=0'
            do $attempt >/dev/null 2>&1 && echo "$attempt"; done
            for name in KILL STOP INT TERM SEGV ABRT; do kill -$name 1; done"""
        assert (box.exec(attempts).stdout, box.exec("prlimit --pid $$ --core=0 && echo alive").stdout) == (
            b"",
            b"alive\n",
        )


@pytest.mark.parametrize(("root", "user"), [(False, None), (True, None), (False, "0"), (True, "nobody")])
def test_killing_or_stopping_everything_leaves_the_sandbox_usable(root, user):
    with pytest.MonkeyPatch.context() as patch, Sandbox(root=root) as box:
        patch.setattr(client, "CONFIRM_SECONDS", 3)
        assert box.exec("sleep 600 & sleep .2; kill -9 -1; kill -9 $$", user=user).exit_code == 137
        assert box.exec("sleep .2; kill -STOP -1; exec sleep 600", user=user, timeout=1).outcome == "timeout"
        assert box.exec("pgrep -cr RSDT sleep", user=user).stdout == b"0\n"


def test_a_time_out_ends_what_root_ran_as_another_user():
    with Sandbox(root=True) as box:
        script = "setpriv --reuid 65534 --regid 65534 --clear-groups sh -c 'trap \"\" TERM; sleep 600'"
        assert (box.exec(script, timeout=0.5).outcome, box.exec("pgrep -c sleep").stdout) == (
            "timeout",
            b"0\n",
        )


@pytest.mark.limits
def test_a_fork_bomb_in_the_background_gives_way_to_the_next_command():
    bomb = (
        "import os, time\nwhile True:\n try: os.fork()\n except OSError: open('full', 'w'); time.sleep(.01)"
    )
    with Sandbox(pids=64, setup="sleep 600 &") as box:
        box.exec(["sh", "-c", 'setsid python3 -c "$0" >/dev/null 2>&1 &', bomb])
        eventually(lambda: box.list_dir() == ["full"])
        eventually(lambda: b"a background job was ended" in box.exec(["true"]).stderr)
        assert box.exec("pgrep -c python3; pgrep -c sleep").stdout == b"0\n1\n"


@pytest.mark.limits
def test_many_small_hogs_are_killed_before_the_guest():
    hogs = "for i in $(seq 60); do sh -c 'x=$(head -c 2000000 /dev/zero | tr \\\\0 a); sleep 2' & done; wait"
    with Sandbox(memory="64m", swap=0) as box:
        box.exec(hogs, timeout=60)
        assert box.exec("cat /proc/self/oom_score_adj").stdout == b"1000\n"


def test_what_is_left_behind_keeps_running_and_printing():
    with Sandbox(setup=CHATTER % "setup") as box:
        result = box.exec(f"{CHATTER % 'exec'} yes >&2 & seq 100000", max_output=10**6)
        assert [line for line in result.stdout.split() if line.isdigit()][-1] == b"100000"
        before = [len(box.read_file(name)) for name in ("setup", "exec")]
        eventually(lambda: min(len(box.read_file(name)) for name in ("setup", "exec")) > max(before) + 20)


def test_scripts_large_arguments_and_odd_names_work(box):
    box.write_file("bare", "echo $1")
    box.write_file("caf\udce9", "")
    assert [box.exec(argv).exit_code for argv in (["./bare"], ["/workspace"], "chmod +x bare")] == [
        126,
        126,
        0,
    ]
    assert (box.exec(["./bare", "\udcff"]).stdout, box.list_dir()) == (b"\xff\n", ["bare", "caf\udce9"])
    assert len(box.exec(["echo", *["é" * 50_000] * 12]).stdout) == 12 * 100_001


async def test_the_guest_reaches_the_sandboxes_own_ports():
    async def fetch(port):
        stream = await sandbox.container.guest.connect(port)
        await stream.send(b"GET /large HTTP/1.0\r\n\r\n")
        received = b""
        while data := await stream.receive():
            received += data
        stream.close()
        return len(received.partition(b"\r\n\r\n")[2])

    script = """head -c 5000000 /dev/zero >large; python3 -m http.server -b 127.0.0.1 8000 &
        curl -so /dev/null --retry 30 --retry-connrefused --retry-delay 1 localhost:8000"""
    async with open_sandbox(make_plan(None, {}), Progress()) as sandbox:
        await sandbox.process(Command(["sh", "-c", script])).run(None, Capture(0), Capture(0))
        assert await fetch(8000) == 5_000_000
        with pytest.raises(Broken, match="nothing answers"):
            await fetch(8001)


def test_a_guest_that_is_frozen_from_outside_costs_only_its_own_sandbox(engine, box, monkeypatch):
    monkeypatch.setattr(client, "CONFIRM_SECONDS", 1)
    with Sandbox() as frozen:
        engine.kill(f"keyless-{frozen.id}", "SIGSTOP")
        with pytest.raises(SandboxLost, match="stopped answering"):
            frozen.exec("sleep 600", timeout=0.5)
        assert engine.containers(filters={"name": f"keyless-{frozen.id}$"}) == []
    assert box.exec("true").exit_code == 0


def test_many_first_runs_at_once_and_a_fill_that_was_cut_short(engine, monkeypatch):
    async def half_fill():
        await (connected := await Engine.connect(BACKEND)).ensure_volume(name, {})
        mount = {"Type": "volume", "Source": name, "Target": "/volume"}
        await helpers.output_of(connected, image, ["mkdir", "/volume/tmp.left"], mounts=[mount])

    def first_run(_):
        with Sandbox() as box:
            return box.exec("echo ran").stdout

    name, image = f"keyless-test-{os.urandom(4).hex()}", keyless("image", "ls", "--default").stdout.strip()
    monkeypatch.setattr(names, "guest_volume", lambda sidecar: name)
    trio.run(half_fill)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_run, range(4))) == [b"ran\n"] * 4
    engine.remove_volume(name)
    assert first_run(None) == b"ran\n"
    for each in (name, f"{name}-whole"):
        engine.remove_volume(each)


def test_what_a_command_wrote_through_a_filter_arrives_and_a_flood_does_no_harm(box):
    script = 'exec > >(while read line; do /bin/echo "$line"; done); seq 200'
    assert len(box.exec(["bash", "-c", script]).stdout.split()) == 200
    assert box.exec("timeout 2 cat /dev/zero | cat &", timeout=30, max_output=1).outcome == "exited"


def test_a_second_copy_enters_read_only_folders_and_one_over_the_budget_is_named(tmp_path):
    (tmp_path / "shut").mkdir()
    (tmp_path / "shut/file").write_text("a")
    (tmp_path / "shut").chmod(0o555)
    with Sandbox(disk="16m") as box:
        for _ in range(2):
            box.copy_in(tmp_path / "shut", ".")
        (tmp_path / "large").write_bytes(bytes(17 * 1024**2))
        with pytest.raises(OSError, match=r"raise --disk: '/workspace/.*large'"):
            box.copy_in(tmp_path / "large", ".")
        assert box.list_dir() == ["shut"]
    (tmp_path / "shut").chmod(0o755)
