"""The sandbox container's configuration, and the check that the engine honoured it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from keyless.backends.docker import seccomp
from keyless.guest.client import Guest
from keyless.spec.errors import EngineError, FileError
from keyless.spec.plan import ROOT_CAPABILITIES
from keyless.spec.settings import Settings

_SHARED_MEMORY = 512 * 1024**2  # browsers crash with the usual 64 MiB; what is used counts as memory
_LIMIT_FLAGS = {
    "Memory": "--memory 0",
    "MemorySwap": "--memory 0",
    "NanoCpus": "--cpus 0",
    "PidsLimit": "--pids 0",
}
# In cgroup v2 and v1. A CPU quota is in microseconds for each tenth of a second.
_CGROUP_FILES = {
    "Memory": ("memory.max memory/memory.limit_in_bytes", 1),
    "NanoCpus": ("cpu.max cpu/cpu.cfs_quota_us", 10_000),
    "PidsLimit": ("pids.max pids/pids.max", 1),
}


def capabilities(settings: Settings) -> list[str]:
    return sorted({*settings.cap, *(ROOT_CAPABILITIES if settings.root else ())})


def host_config(
    settings: Settings, sidecar: str, engine_info: Mapping[str, Any], disk: int, *, lets_sudo: bool
) -> dict[str, Any]:
    options = seccomp.security_options(settings.cap)
    return {
        "NetworkMode": f"container:{sidecar}",
        "Runtime": settings.runtime or "",
        "IpcMode": "private",
        "Init": False,  # the guest is the first process, which nothing inside can signal
        "AutoRemove": True,
        "CapDrop": ["ALL"],
        "CapAdd": capabilities(settings),
        "SecurityOpt": [each for each in options if not (lets_sudo and each == "no-new-privileges")],
        "ShmSize": _SHARED_MEMORY,
        # A core dump is written by the host's handler, outside every limit.
        "Ulimits": [
            {"Name": "core", "Soft": 0, "Hard": 0},
            *([{"Name": "fsize", "Soft": disk, "Hard": disk}] if disk else []),
        ],
        **_limits(settings, engine_info),
    }


def check_runtime(wanted: str | None, engine_info: Mapping[str, Any]) -> None:
    """These may fail with words of their own, before `check_inside` can tell."""
    name = wanted or engine_info.get("DefaultRuntime", "")
    program = (engine_info.get("Runtimes") or {}).get(name, {}).get("path") or name
    if re.search(r"\b(runsc|kata)\b[^/]*$", program):
        raise _own_kernel(name)


def check_applied(wanted: Mapping[str, Any], applied: Mapping[str, Any], sidecar: str) -> None:
    """An engine drops a limit that its kernel cannot enforce, with no more than a warning."""
    _refuse_dropped([key for key in _LIMIT_FLAGS if key in wanted and applied.get(key) != wanted[key]])
    if applied.get("NetworkMode") != f"container:{sidecar}" or applied.get("Privileged"):
        raise EngineError("the engine did not confine the sandbox as asked, so it was not started")


async def check_inside(guest: Guest, wanted: Mapping[str, Any], engine_info: Mapping[str, Any]) -> None:
    """What the kernel says, before anything but the guest has run."""

    async def read(*paths: str) -> list[str]:
        for path in paths:
            with suppress(FileError):
                return (await guest.read(path, 64 * 1024)).decode(errors="replace").split()
        return [""]

    if await read("/proc/sys/kernel/osrelease") != [engine_info["KernelVersion"]]:
        raise _own_kernel(wanted.get("Runtime") or engine_info.get("DefaultRuntime", ""))
    if ("Seccomp:", "2") not in pairwise(await read("/proc/self/status")):
        raise EngineError("the engine does not apply seccomp to the sandbox, so it was not started")
    dropped = []
    for key, (files, scale) in _CGROUP_FILES.items():
        if key in wanted:
            found = (await read(*(f"/sys/fs/cgroup/{name}" for name in files.split())))[0]
            dropped += [] if found.isdigit() and 0 < int(found) * scale <= wanted[key] else [key]
    _refuse_dropped(dropped)


def _own_kernel(runtime: str) -> EngineError:
    return EngineError(
        f"the runtime {runtime} gives the sandbox a kernel of its own, as gVisor and Kata do. "
        "The gateway could not capture its connections. "
        "Choose one such as runc or crun with --runtime"
    )


def _refuse_dropped(keys: list[str]) -> None:
    if keys:
        flags = " ".join(dict.fromkeys(_LIMIT_FLAGS[key] for key in keys))
        raise EngineError(
            f"the engine cannot enforce the limits {', '.join(keys)}. To run without them, pass {flags}"
        )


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
