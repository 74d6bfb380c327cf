"""A sandbox's disk budget. Engines have a quota on only a few file systems, so we measure it."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import trio

from keyless.backends.docker import helpers
from keyless.backends.docker.engine import Engine
from keyless.backends.seam import DEFAULT_DISK_BYTES
from keyless.guest.container import Container
from keyless.host.text import size
from keyless.spec.errors import EngineError
from keyless.spec.settings import Settings

_LOOK_SECONDS = 0.5
_BLIND_SECONDS = 10
_MOST_FAILURES = 3
# Files changed since the start, then open files that have no name left. Hard links count once.
_MEASURE = r"""
cd /proc/1/root || exit
{ find . \( -path ./proc -o -path ./sys -o -path ./dev \) -prune -o -newerct "$0" -printf '%n %D:%i %b\n'
  find -L /proc/[0-9]*/fd -mindepth 1 -maxdepth 1 -type f -links 0 ! -fstype tmpfs -printf '%n %D:%i %b\n'
} | awk '$1 == 1 || !seen[$2]++ { blocks += $3 } END { printf "%.0f", blocks * 512 }'
"""


def budget(settings: Settings, engine: Engine) -> int:
    if settings.disk is not None:
        return settings.disk
    return min([DEFAULT_DISK_BYTES, *(free // 2 for free in _free(_engine_folder(engine)))])


async def enforce(
    engine: Engine, sandbox: str, sidecar: str, container: Container, mounted: Sequence[Path]
) -> None:
    """Measuring is slow, so it waits until the disks have lost as much space as the budget has left."""
    limit, visible = container.disk_budget, _engine_folder(engine)
    is_blind = not visible or engine.uses_containerd  # whose layers may lie on another disk
    folders, left, next_look = [*visible, *mounted], limit, trio.current_time() + _BLIND_SECONDS
    free, failures = _free(folders), 0
    while True:
        await trio.sleep(_LOOK_SECONDS)
        before, free = free, _free(folders)
        left -= max([0, *(then - now for then, now in zip(before, free, strict=False))])
        if left < 0 or (is_blind and trio.current_time() > next_look):
            began, used = trio.current_time(), await _measure(engine, sandbox, sidecar)
            next_look = began + max(_BLIND_SECONDS, 20 * (trio.current_time() - began))
            failures = failures + 1 if used is None else 0
            if failures == _MOST_FAILURES:
                return await container.stop(
                    "the sandbox was stopped, because what it has written could not be measured"
                )
            if used is None:
                left = -1
                continue
            if used > limit:
                why = f"the sandbox was stopped, having written {size(used)}, over its budget: raise --disk"
                return await container.stop(why)
            left = limit - used


async def _measure(engine: Engine, sandbox: str, sidecar: str) -> int | None:
    with suppress(EngineError, ValueError):
        started = (await engine.call(engine.api.inspect_container, sandbox))["State"]["StartedAt"]
        argv, capabilities = ["sh", "-c", _MEASURE, started], ["SYS_PTRACE", "DAC_OVERRIDE"]
        return int(await helpers.output_of(engine, sidecar, argv, capabilities, beside=sandbox) or b"")
    return None


def _engine_folder(engine: Engine) -> list[Path]:
    folder = Path(engine.info.get("DockerRootDir") or "/nonexistent")
    return [folder] if engine.is_local and _free([folder]) else []


def _free(folders: Sequence[Path]) -> list[int]:
    try:
        return [shutil.disk_usage(folder).free for folder in folders]
    except OSError:
        return []
