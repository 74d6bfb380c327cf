"""The small container whose network namespace, loopback only, a sandbox joins."""

import inspect
from typing import Any

from keyless.engines import seccomp
from keyless.wires import sidecar_program

HOSTNAME = "sandbox"


def sidecar_config(image: str, handover_folder: str) -> dict[str, Any]:
    return {
        "Image": image,
        "Entrypoint": ["python3", "-I", "-S", "-c", inspect.getsource(sidecar_program)],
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
            "Mounts": [{"Type": "bind", "Source": handover_folder, "Target": "/handover", "ReadOnly": True}],
        },
    }
