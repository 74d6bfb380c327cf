"""Removes a process's containers when that process dies without doing so.

A container ends by itself when its stdin closes, but one that was only created has no process to notice. So
this file also runs as a program: it waits on a pipe that only its owner holds open.
"""

import os
import site
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

OWNER_LABEL = "keyless.owner"
MACHINE_LABEL = "keyless.owner.machine"
STARTED_LABEL = "keyless.owner.started"

_ENGINE_VARIABLES = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST")


def machine() -> str:
    """Where a process id means what it does here. Other machines and containers may share the engine."""
    namespace = Path("/proc/self/ns/pid")
    return f"{os.uname().nodename} {namespace.readlink() if namespace.exists() else ''}"


def start_time(pid: int) -> str | None:
    """Tells a process from a later one with its id. Empty if it has ended, and None if we cannot see."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return "" if fields[0] == "Z" else fields[19]


@contextmanager
def watched(backend: str = "docker") -> Iterator[dict[str, str]]:
    """The labels for a container that exists only within this block."""
    owner, process = _watchdog(os.getpid(), backend, tuple(map(os.environ.get, _ENGINE_VARIABLES)))
    _tell(process, b"+")
    yield {OWNER_LABEL: owner, MACHINE_LABEL: machine(), STARTED_LABEL: start_time(os.getpid()) or ""}
    _tell(process, b"-")  # not after an error, when the container may have been left


def _tell(process: subprocess.Popen[bytes], sign: bytes) -> None:
    assert process.stdin
    with suppress(OSError):
        os.write(process.stdin.fileno(), sign)


@cache
def _watchdog(pid: int, backend: str, engine: tuple[str | None, ...]) -> tuple[str, subprocess.Popen[bytes]]:
    """One for each process and engine."""
    from keyless.backends import helper_environment  # not at the top, where the program would pay for it

    owner = f"{pid}-{os.urandom(8).hex()}"
    process = subprocess.Popen(
        [sys.executable, "-P", "-S", __file__, owner, backend],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=helper_environment(),
        cwd="/",
        start_new_session=True,
    )
    # A forked child must not keep the pipe open after its parent has died.
    assert process.stdin
    os.register_at_fork(after_in_child=process.stdin.close)
    return owner, process


def _sweep_after_owner(owner: str, backend: str) -> None:
    containers = 0
    while signs := os.read(0, 4096):
        containers += signs.count(b"+") - signs.count(b"-")
    if not containers:
        return
    site.main()  # only now, as it is most of the cost of starting
    from docker.errors import APIError

    from keyless.backends.docker.clients import open_client

    api, _ = open_client(backend)
    # A request to create a container may still have been on its way when the owner died.
    for pause in (0, 2):
        time.sleep(pause)
        for container in api.containers(all=True, filters={"label": f"{OWNER_LABEL}={owner}"}):
            with suppress(APIError):
                with suppress(APIError):  # Podman would wait for a polite stop
                    api.kill(container["Id"])
                api.remove_container(container["Id"], force=True, v=True)
    for volume in api.volumes({"label": f"{OWNER_LABEL}={owner}"})["Volumes"] or ():
        with suppress(APIError):
            api.remove_volume(volume["Name"])


if __name__ == "__main__":
    _sweep_after_owner(*sys.argv[1:])
