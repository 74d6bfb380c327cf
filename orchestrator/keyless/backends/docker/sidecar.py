"""The small container whose network namespace, loopback only, a sandbox joins."""

from collections.abc import Collection
from typing import Any

import trio

from keyless.backends.docker import helpers, seccomp
from keyless.backends.docker.attach import Attachment
from keyless.guest import runtime
from keyless.guest.container import Container
from keyless.guest.program.sidecar import ADDRESS
from keyless.spec.errors import EngineError
from keyless.spec.furniture import HOSTNAME

_LAST_WORDS_SECONDS = 2


def sidecar_config(
    image: str, handover_folder: str | None, user_namespace: str, host_ports: Collection[int] = ()
) -> dict[str, Any]:
    """With no folder, it relays."""
    mounts = [{"Type": "bind", "Source": handover_folder, "Target": "/handover", "ReadOnly": True}]
    return {
        "Image": image,
        "Entrypoint": runtime.sidecar_argv("handover" if handover_folder else "relay", host_ports),
        "Hostname": HOSTNAME,
        "User": "0:0",
        **helpers.ATTACHED,
        "HostConfig": {
            "NetworkMode": "none",
            "Dns": [ADDRESS],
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


async def write_name_files(container: Container, is_root: bool) -> None:
    """Docker shares the sidecar's two with the sandbox. Podman gives it the host's, or none."""
    guest = await container.guest_of(None if is_root else "0")
    await guest.write("/etc/resolv.conf", f"nameserver {ADDRESS}\n".encode())
    await guest.write("/etc/hosts", f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode())


def failure(streams: Attachment) -> EngineError:
    why = streams.complaints.decode(errors="replace").strip()
    return EngineError(f"the sandbox's network could not be set up: {why or 'the sidecar ended'}")


async def until_ended(streams: Attachment) -> None:
    while await streams.receive():
        pass


async def last_words(streams: Attachment) -> EngineError | None:
    with trio.move_on_after(_LAST_WORDS_SECONDS):
        await until_ended(streams)
    return failure(streams) if streams.complaints else None
