import asyncio
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio

import keyless
from tests.support.cli import keyless as cli
from tests.support.pki import HOST, KEY
from tests.support.waiting import eventually

SLEEPERS = "pgrep -c -x sleep"


def test_output_is_capped_while_it_is_read(box):
    result = box.exec("head -c 300000000 /dev/zero; printf '\\377' >&2", max_output=1000)
    assert (len(result.stdout), result.stderr, result.truncated, result.exit_code) == (1000, b"\xff", True, 0)


def test_leaving_a_stream_ends_its_command(box):
    with box.stream("echo out; sleep .2; echo err >&2; sleep 600") as stream:
        assert [next(stream), next(stream)] == [
            keyless.Output("stdout", b"out\n"),
            keyless.Output("stderr", b"err\n"),
        ]
    assert (stream.exit_code, box.exec(SLEEPERS).stdout) == (None, b"0\n")


def test_cancelling_under_asyncio_or_trio_ends_the_command(box):
    async def under_asyncio():
        async with keyless.AsyncSandbox() as own:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(own.exec("sleep 600"), 1)
            return await own.exec(SLEEPERS)

    async def under_trio():
        with trio.move_on_after(1):
            await box.as_async().exec("sleep 600")
        return await box.as_async().exec(SLEEPERS)

    assert [asyncio.run(under_asyncio()).stdout, trio.run(under_trio).stdout] == [b"0\n"] * 2


def test_bad_calls_are_explained(box):
    with pytest.raises(keyless.ExecError, match="nowhere"):
        box.exec("true", cwd="nowhere")
    with pytest.raises(keyless.ExecError, match="nobody-here"):
        box.exec("true", user="nobody-here")
    with pytest.raises(PermissionError):
        box.write_file("/etc/mine", "")
    box.exec("mkfifo pipe")
    with pytest.raises(keyless.FileError, match="not a regular file"):
        box.read_file("pipe")
    with pytest.raises(keyless.UsageError, match="not been started"):
        keyless.Sandbox().exec("true")
    with pytest.raises(keyless.UsageError, match="did you mean memory"):
        keyless.Sandbox(memroy="1g")


def test_a_real_value_gets_in_by_no_call(box):
    box.write_file("notes", f"key={KEY}")
    assert box.exec('[ "$(cat notes)" = "key=$TOKEN" ]').exit_code == 0
    for options in ({"command": ["echo", KEY]}, {"command": "true", "env": {"A": KEY}}):
        with pytest.raises(keyless.UsageError, match="real value of TOKEN"):
            box.exec(**options)


def test_set_policy_cuts_a_download_and_brings_a_new_secret(api):
    other = api.policy({"secrets": {"TOKEN": {"to": HOST}}}).rename(api.folder / "other.yaml")

    async def endless(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"begun\n", "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass

    api.routes["/endless"] = endless
    api.add_repository("acme/private")
    with keyless.Sandbox(api.policy({"allow": "open.example.test"}), environ={"TOKEN": KEY}) as box:
        with box.stream("curl -sN https://open.example.test/endless") as stream:
            for _ in stream:
                box.set_policy(other, phase="verifier")
        assert stream.exit_code != 0
        assert box.exec(f"git clone -q https://{HOST}/acme/private").exit_code == 0
        rows = [row for row in box.egress() if row["kind"] == "http"]
        assert (rows[0]["failure"], rows[-1]["phase"], rows[-1]["secrets"]) == (
            "not_allowed",
            "verifier",
            ["TOKEN"],
        )


def test_sandboxes_share_a_gateway_and_nothing_else(box, policy, api):
    with keyless.Sandbox(policy, environ={"TOKEN": KEY}) as other:
        assert [thread.name for thread in threading.enumerate()].count("keyless") == 1
        stolen = box.exec("printenv TOKEN").stdout.decode().strip()
        assert (
            b"foreign_credential"
            in other.exec(f"curl -s -H 'Authorization: {stolen}' https://{HOST}/").stdout
        )
        box.exec("python3 -m http.server 8000 >/dev/null 2>&1 &")
        probe = "curl -so /dev/null -w '%{http_code} ' http://localhost:8000/ -o /dev/null http://198.18.0.1:8000/"
        eventually(lambda: box.exec(probe).stdout.startswith(b"200"))
        assert other.exec(probe).stdout == b"000 403 "
        assert (api.seen, other.exec("pgrep -c python3").stdout) == ([], b"0\n")


def test_an_idle_sandbox_stops_and_a_busy_one_does_not(engine):
    with keyless.Sandbox(idle_timeout=2) as box:
        assert box.exec("sleep 4").exit_code == 0
        eventually(lambda: not engine.containers(filters={"name": box.id}))
        with pytest.raises(keyless.SandboxLost, match="2 idle seconds"):
            box.exec("true")


def test_a_thousand_execs_leave_descriptors_and_memory_flat(box, record_property):
    def measure(execs):
        with ThreadPoolExecutor(3) as pool:
            assert {result.stdout for result in pool.map(box.exec, [["echo"]] * execs)} == {b"\n"}
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(list(Path("/proc/self/fd").iterdir())), pages * os.sysconf("SC_PAGESIZE") / 1e6

    (descriptors, megabytes), after = measure(50), measure(1000)
    record_property("growth", (after[0] - descriptors, after[1] - megabytes))
    assert (after[0] <= descriptors + 2, after[1] < megabytes + 5) == (True, True), (
        descriptors,
        megabytes,
        after,
    )
    assert int(box.exec("ps -e | wc -l").stdout) < 8


def test_a_program_that_never_closes_leaves_a_sealed_log_and_no_container(engine):
    program = "import keyless; print(keyless.Sandbox().start().id)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr, cli("log", "verify").stdout[:6]) == (0, "", "sealed")
    eventually(lambda: not engine.containers(all=True, filters={"name": done.stdout.strip()}))
