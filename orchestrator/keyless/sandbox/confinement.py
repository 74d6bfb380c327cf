"""The sandbox container's configuration, and the check that the engine honoured it."""

from collections.abc import Mapping
from typing import Any

from keyless.engines import seccomp
from keyless.errors import EngineError
from keyless.sandbox.furnishing import UID
from keyless.settings import Settings

ROOT_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "SETUID", "SETGID")

_SHARED_MEMORY = 512 * 1024**2  # browsers crash with the usual 64 MiB; what is used counts as memory
_LIMIT_FLAGS = {
    "Memory": "--memory 0",
    "MemorySwap": "--memory 0",
    "NanoCpus": "--cpus 0",
    "PidsLimit": "--pids 0",
}


def capabilities(settings: Settings) -> list[str]:
    return sorted({*settings.cap, *(ROOT_CAPABILITIES if settings.root else ())})


def sandbox_config(
    settings: Settings, image: str, sidecar: str, engine_info: Mapping[str, Any], disk: int
) -> dict[str, Any]:
    return {
        "Image": image,
        # The keeper: a shell that ends, and the container with it, when the owner's end of its stdin closes.
        "Entrypoint": ["/bin/sh"],
        "Cmd": [],
        "User": "0:0",
        "WorkingDir": "/",
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "HostConfig": {
            "NetworkMode": f"container:{sidecar}",
            "IpcMode": "private",
            "Init": True,
            "AutoRemove": True,
            "CapDrop": ["ALL"],
            "CapAdd": capabilities(settings),
            "SecurityOpt": seccomp.security_options(settings.cap),
            "GroupAdd": [str(UID)],  # so that a mount's owner can use what was installed in the home folder
            "ShmSize": _SHARED_MEMORY,
            # A core dump is written by the host's handler, outside every limit.
            "Ulimits": [
                {"Name": "core", "Soft": 0, "Hard": 0},
                *([{"Name": "fsize", "Soft": disk, "Hard": disk}] if disk else []),
            ],
            **_limits(settings, engine_info),
        },
    }


def check_applied(wanted: Mapping[str, Any], applied: Mapping[str, Any]) -> None:
    """An engine drops a limit that its kernel cannot enforce, with no more than a warning."""
    for key, flag in _LIMIT_FLAGS.items():
        if key in wanted and applied.get(key) != wanted[key]:
            raise EngineError(f"the engine cannot enforce the limit {key}. To run without it, pass {flag}")
    if applied.get("NetworkMode") != wanted["NetworkMode"] or applied.get("Privileged"):
        raise EngineError("the engine did not confine the sandbox as asked, so it was not started")


def _limits(settings: Settings, engine_info: Mapping[str, Any]) -> dict[str, int]:
    limits = {
        "Memory": settings.memory,
        "NanoCpus": int(min(settings.cpus, engine_info["NCPU"]) * 1e9),
        "PidsLimit": settings.pids,
    }
    # Many kernels do not account for swap. That stops a start only if the user set a swap limit.
    if settings.memory and (settings.swap is not None or engine_info.get("SwapLimit")):
        limits["MemorySwap"] = settings.memory + (settings.memory if settings.swap is None else settings.swap)
    return {key: value for key, value in limits.items() if value}
