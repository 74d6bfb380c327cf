"""The small container whose network namespace, loopback only, a sandbox joins."""

import inspect
from typing import Any

import trio

from keyless.engines import seccomp
from keyless.engines.attach import STDERR, Attachment
from keyless.errors import EngineError
from keyless.wires import relay_program, sidecar_program

_LAST_WORDS_SECONDS = 2

HOSTNAME = "sandbox"
# Docker shares the sidecar's two files with the sandbox. Podman gives it the host's, or none.
OWN_NAME_FILES = (
    f"n=0; echo nameserver {sidecar_program.ADDRESS} >/etc/resolv.conf && "
    f"echo 127.0.0.1 localhost {HOSTNAME} >/etc/hosts && echo ::1 localhost >>/etc/hosts && n=1"
)


def sidecar_config(image: str, handover_folder: str | None, user_namespace: str) -> dict[str, Any]:
    """With no folder, it relays."""
    start = (
        "hand_over()" if handover_folder else f"{inspect.getsource(relay_program)}\nRelay(*listen()).run()"
    )
    mounts = [{"Type": "bind", "Source": handover_folder, "Target": "/handover", "ReadOnly": True}]
    return {
        "Image": image,
        "Entrypoint": ["python3", "-I", "-S", "-c", f"{inspect.getsource(sidecar_program)}\n{start}"],
        "Hostname": HOSTNAME,
        "User": "0:0",
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "HostConfig": {
            "NetworkMode": "none",
            "Dns": [sidecar_program.ADDRESS],
            "DnsSearch": ["."],
            "DnsOptions": ["ndots:1"],
            "ExtraHosts": [f"{HOSTNAME}:127.0.0.1"],
            "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
            "CapDrop": ["ALL"],
            "CapAdd": ["NET_ADMIN"],
            # SELinux would keep it from the owner's socket. It runs no code but ours.
            "SecurityOpt": [*seccomp.security_options(), "label=disable"],
            "ReadonlyRootfs": True,
            "AutoRemove": True,
            "UsernsMode": user_namespace,
            "Mounts": mounts if handover_folder else [],
        },
    }


def failure(words: bytes) -> EngineError:
    why = words.decode(errors="replace").strip()[-1000:]
    return EngineError(f"the sandbox's network could not be set up: {why or 'the sidecar ended'}")


async def complaints(streams: Attachment) -> bytes:
    """Returns when the sidecar has ended."""
    words = b""
    while frame := await streams.receive():
        words += frame[1] if frame[0] == STDERR else b""
    return words


async def last_words(streams: Attachment) -> EngineError | None:
    with trio.move_on_after(_LAST_WORDS_SECONDS):
        if words := await complaints(streams):
            return failure(words)
    return None
