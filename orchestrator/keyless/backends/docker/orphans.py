"""Containers that outlived both their owner and its watchdog."""

import os
from collections.abc import Mapping

from keyless.backends.docker import watchdog
from keyless.backends.docker.engine import Engine


async def remove_orphans(engine: Engine) -> list[str]:
    """Returns their names."""
    ours = await engine.call(engine.api.containers, all=True, filters={"label": watchdog.MACHINE_LABEL})
    orphans = [container for container in ours if _is_ownerless(container["Labels"])]
    for container in orphans:
        await engine.remove(container["Id"])
    return [container["Names"][0].lstrip("/") for container in orphans]


def _is_ownerless(labels: Mapping[str, str]) -> bool:
    pid = labels.get(watchdog.OWNER_LABEL, "").partition("-")[0]
    if labels[watchdog.MACHINE_LABEL] != watchdog.machine() or not pid.isdigit():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return watchdog.start_time(int(pid)) not in (None, labels.get(watchdog.STARTED_LABEL))
