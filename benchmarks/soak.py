"""`make soak`: mixed traffic from many sandboxes, under one fault after another. It stops at the first broken promise."""

import argparse
import gc
import json
import os
import resource
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

import pytest

from benchmarks.unruly import unruly_upstream
from keyless import KeylessError, Sandbox, SandboxLost
from keyless.backends.docker.clients import open_client
from keyless_gateway.audit.reader import read_rows
from tests.support.cli import KEYLESS, keyless, with_small_disk
from tests.support.own_engine import own_engine
from tests.support.pki import CA, HOST, KEY
from tests.support.waiting import eventually

QUIET = 6
LOG_SIZE = 4 * 1024**2
CURL = 'curl -s -m 30 -H "Authorization: $TOKEN"'
FLOOD = f"""
import socket
held = []
for number in range(12000):
    try:
        socket.gethostbyname(f"n{{number}}.flood.test")
        if number < 700:
            held.append(socket.create_connection(("{HOST}", 443), 5))
    except OSError:
        pass
"""
# Needs only the smallest image.
BARE_REQUESTS = f"""
import os, socket, ssl
context = ssl.create_default_context()
for number in range(100000):
    with context.wrap_socket(socket.create_connection(("{HOST}", 443)), server_hostname="{HOST}") as tls:
        head = f"GET /echo/{{os.urandom(8).hex()}} HTTP/1.0\\r\\nHost: {HOST}\\r\\n"
        tls.sendall(f"{{head}}Authorization: {{os.environ['TOKEN']}}\\r\\n\\r\\n".encode())
        print(tls.recv(999)[:12].decode(), flush=True)
"""


class Soak:
    def __init__(self, folder, port, engine):
        self.folder, self.engine = folder, engine
        self.policy, self.ids, self.outputs = folder / "policy.json", count(), Counter()
        self.out_of_descriptors = threading.Event()
        self._rules = {
            "secrets": {"TOKEN": {"to": HOST}},
            "upstream": {"connect_to": {HOST: f"127.0.0.1:{port}"}, "ca": "ca.pem", "proxy": "none"},
        }
        CA.cert_pem.write_to_path(folder / "ca.pem")
        self.save_policy()

    def url(self, kind):
        return f"https://{HOST}/{kind}/{next(self.ids)}"

    def sandbox(self, **options):
        return Sandbox(self.policy, environ={"TOKEN": KEY}, **options)

    def run(self, box, script):
        result = box.exec(script, timeout=300)
        assert KEY.encode() not in result.stdout + result.stderr
        return result

    def keep_working(self, box, stop):
        """What a well-behaved sandbox does. Only the owner's own lack of descriptors excuses a failure."""
        script = "; ".join(
            f"{CURL} {flags} {{}} | wc -c" for flags in ("", "--compressed", "", "-T /usr/bin/git")
        )
        while not stop.wait(0.5):
            excused = self.out_of_descriptors.is_set()
            try:
                sizes = self.run(
                    box, script.format(*map(self.url, ("echo", "gzip", "stream", "upload")))
                ).stdout.split()
            except KeylessError as error:
                sizes = error
            if sizes == [b"40", b"40", b"800", b"2"]:
                self.outputs["quiet rounds"] += 1
            else:
                assert excused or self.out_of_descriptors.is_set(), sizes

    def save_policy(self):
        self.policy.write_text(json.dumps({**self._rules, "allow": [f"host{next(self.ids)}.example.test"]}))

    def break_policy(self):
        self.policy.write_text("{")
        time.sleep(1)
        self.save_policy()

    def bad_upstreams(self):
        with self.sandbox() as box:
            for kind in ("reset", "truncate", "stall"):
                assert self.run(box, f"{CURL} -m 2 -f {self.url(kind)}").exit_code, kind
            assert self.run(box, f"{CURL} -f {self.url('echo')}").exit_code == 0

    def flood(self):
        with self.sandbox(log_size=LOG_SIZE) as box:
            box.exec(["python3", "-c", FLOOD], timeout=300)
            self.run(box, f"{CURL} -Z --parallel-max 300 -o /dev/null '{self.url('echo')}-[1-6000]'")
            reasons = {row["reason"] for row in read_rows(box.audit_log)}
            assert "limit_reached" in reasons, reasons
            assert b"audit_failed" in self.run(box, f"{CURL} {self.url('echo')}").stdout
        assert box.audit_log.stat().st_size < LOG_SIZE + 1024**2

    def kill_sidecars(self):
        with self.sandbox(wire="handover") as box:  # the gateway has the sockets, so nothing changes
            self.engine.kill(f"keyless-{box.id}-net")
            assert self.run(box, f"{CURL} -f {self.url('echo')}").exit_code == 0
        with self.sandbox(wire="relay") as box, pytest.raises(SandboxLost, match="network's container"):
            self.engine.kill(f"keyless-{box.id}-net")
            self.run(box, f"{CURL} -f {self.url('echo')} || sleep 60")

    def kill_owner(self):
        with self._owner() as owner:
            owner.kill()
        self.wait_until_gone(owner.pid)

    def kill_engine(self):
        with own_engine() as engine, self._owner("--image", engine.image, env=engine.env) as owner:
            engine.kill()
            assert KEY not in "".join(owner.communicate(timeout=120))
            assert owner.returncode == 125, owner.returncode

    def fill_the_logs_disk(self):
        (disk := self.folder / f"disk{next(self.ids)}").mkdir()
        wrapper = with_small_disk(disk, "64k", f"{disk}.jsonl")
        requests = f"{CURL} '{self.url('echo')}-[1-300]' | tail -c 200"
        done = keyless(
            "run",
            "-p",
            self.policy,
            "--audit",
            disk / "log",
            "sh",
            "-c",
            requests,
            env={"TOKEN": KEY},
            wrapper=wrapper,
        )
        assert "audit_failed" in done.stdout

    def run_out_of_descriptors(self):
        limit, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
        self.out_of_descriptors.set()
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 50, limit[1]))
        for _ in range(300):
            with suppress(OSError):
                while True:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            time.sleep(0.01)
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        time.sleep(3)
        self.out_of_descriptors.clear()

    def wait_until_gone(self, pid):
        def owners():
            return [
                each["Labels"]["keyless.owner"]
                for each in self.engine.containers(all=True, filters={"label": "keyless.owner"})
            ]

        eventually(lambda: not any(owner.startswith(f"{pid}-") for owner in owners()))

    def _owner(self, *flags, env=None):
        command = [KEYLESS, "run", "-p", self.policy, *flags, "python3", "-c", BARE_REQUESTS]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        owner = subprocess.Popen(command, env={**os.environ, "TOKEN": KEY, **(env or {})}, text=True, **pipes)
        assert [owner.stdout.readline()[-4:] for _ in range(5)] == ["200\n"] * 5, owner.communicate()
        return owner


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def run_faults(soak, seconds):
    faults = [
        soak.save_policy,
        soak.break_policy,
        soak.bad_upstreams,
        soak.flood,
        soak.kill_sidecars,
        soak.kill_owner,
    ]
    faults += [
        soak.fill_the_logs_disk,
        soak.run_out_of_descriptors,
        *([soak.kill_engine] if os.getuid() == 0 else []),
    ]
    deadline, memory, stop = time.monotonic() + seconds, [], threading.Event()
    with soak.sandbox() as box:  # what is opened once for each process is no leak
        soak.run(box, f"{CURL} -f {soak.url('echo')}")
    descriptors_before = descriptors()
    with ExitStack() as stack:
        boxes = [
            stack.enter_context(soak.sandbox(wire=("handover", "relay")[number % 2]))
            for number in range(QUIET)
        ]
        pool = stack.enter_context(ThreadPoolExecutor(QUIET))
        stack.callback(stop.set)
        working = [pool.submit(soak.keep_working, box, stop) for box in boxes]
        while len(memory) < 2 or time.monotonic() < deadline:
            for fault in faults:
                fault()
                for each in filter(lambda each: each.done(), working):
                    each.result()
            memory.append(megabytes())
            print(
                f"round {len(memory)}: {len(faults)} faults, {memory[-1]:.0f} MB, {descriptors()} descriptors",
                flush=True,
            )
        for box in boxes:
            assert soak.run(box, f"{CURL} -f {soak.url('echo')}; cat /proc/*/environ").stdout.startswith(
                b"ghp_"
            )
    for each in working:
        each.result()
    assert memory[-1] < memory[0] + 25, memory
    assert descriptors() <= descriptors_before + 2, (descriptors_before, descriptors())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200, help="It runs at least two rounds of faults.")
    seconds = parser.parse_args().seconds
    signal.alarm(seconds + 1200)
    with tempfile.TemporaryDirectory() as name, closing(open_client("docker")[0]) as engine:
        os.environ["KEYLESS_STATE_DIR"] = f"{name}/state"
        with unruly_upstream(seen := Path(name, "seen")) as port:
            run_faults(soak := Soak(Path(name), port, engine), seconds)
        soak.wait_until_gone(os.getpid())
        logs = [log for log in Path(name).rglob("*.jsonl") if log.exists()]
        requests = set(seen.read_text().split())
        assert not requests - {row["path"] for log in logs for row in read_rows(log)}, (
            "a request left unrecorded"
        )
        assert not any(KEY.encode() in path.read_bytes() for path in Path(name).rglob("*") if path.is_file())
        assert soak.outputs["quiet rounds"] > QUIET
    print(
        f"all {len(requests):,} requests are in the {len(logs)} logs; "
        f"quiet sandboxes did {soak.outputs['quiet rounds']:,} rounds"
    )


if __name__ == "__main__":
    main()
