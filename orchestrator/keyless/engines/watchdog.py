"""Removes a process's containers when that process dies without doing so.

A container ends by itself when its stdin closes, but a root agent can stop the shell that notices. So
this file also runs as a program: it waits on a pipe that only its owner holds open.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache

OWNER_LABEL = "keyless.owner"


def owner_labels() -> dict[str, str]:
    return {OWNER_LABEL: _watched(os.getpid())[0]}


@cache
def _watched(pid: int) -> tuple[str, subprocess.Popen[bytes]]:
    owner = f"{pid}-{os.urandom(8).hex()}"
    # It needs to find the engine, and none of the owner's secrets.
    kept = ("DOCKER_", "HOME", "PATH", "XDG_", "SSH_AUTH_SOCK", "PYTHON", "LD_LIBRARY_PATH")
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, owner],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if name.startswith(kept)},
        cwd="/",
        start_new_session=True,
    )
    # A forked child must not keep the pipe open after its parent has died.
    assert process.stdin
    os.register_at_fork(after_in_child=process.stdin.close)
    return owner, process


def _sweep_after_owner(owner: str) -> None:
    sys.stdin.buffer.read()
    import docker

    api = docker.from_env().api
    # A request to create a container may still have been on its way when the owner died.
    for pause in (0, 2):
        time.sleep(pause)
        for container in api.containers(all=True, filters={"label": f"{OWNER_LABEL}={owner}"}):
            with suppress(docker.errors.APIError):
                api.remove_container(container["Id"], force=True, v=True)


if __name__ == "__main__":
    _sweep_after_owner(sys.argv[1])
