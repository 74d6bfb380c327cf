"""How long starting takes, and what many sandboxes cost."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import traffic
from keyless import Sandbox
from tests.support.cli import KEYLESS
from tests.support.pki import HOST

CROWD = 100


def timed(work):
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def command(*words):
    return lambda: subprocess.run(words, check=True, stdin=subprocess.DEVNULL, capture_output=True)


def measure(image, box):
    """Milliseconds. `box` has been running for a while."""
    further = Sandbox()
    return {
        "docker run": timed(command("docker", "run", "--rm", "--network", "none", image, "true")),
        "keyless run": timed(command(KEYLESS, "run", "--", "true")),
        "further sandbox": timed(further.start),
        "closing it": timed(further.close),
        "docker exec": timed(command("docker", "exec", f"keyless-{box.id}", "true")),
        "library exec": timed(lambda: box.exec(["true"])),
        "write_file": timed(lambda: box.write_file("file", bytes(1000))),
        "read_file": timed(lambda: box.read_file("file")),
    }


def crowd(folder, port):
    """Errors, and the owner's peak megabytes. It runs in a process of its own."""
    errors, megabytes = subprocess.check_output([sys.executable, "-m", __name__, folder, str(port)]).split()
    return int(errors), float(megabytes)


def _crowd(folder, port):
    def stream(box):
        result = box.exec(
            f'curl -fsN -H "authorization: Bearer $TOKEN" https://{HOST}/events/600/50 | grep -c ^data'
        )
        return result.stdout != b"600\n"

    document, environ = traffic.policy(folder, port)
    boxes = [Sandbox(document, environ=environ) for _ in range(CROWD)]
    with ExitStack() as stack:
        few, all_at_once = (stack.enter_context(ThreadPoolExecutor(count)) for count in (4, CROWD))
        stack.callback(lambda: list(few.map(Sandbox.close, boxes)))
        list(few.map(Sandbox.start, boxes))
        errors = sum(all_at_once.map(stream, boxes))
    print(errors, int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6)


if __name__ == "__main__":
    _crowd(Path(sys.argv[1]), int(sys.argv[2]))
