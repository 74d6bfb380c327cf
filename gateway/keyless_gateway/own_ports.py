"""The ports on which this user's keyless processes listen. No sandbox is ever connected to one."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keyless_policies.errors import KeylessError


def private_folder() -> Path:
    """It has a short path, outlasts this process, and is the same whatever the settings."""
    folder = Path(f"/tmp/keyless-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode != 0o40700:
        raise KeylessError(f"{folder} is not a private folder of yours: remove it")
    return folder


@contextmanager
def claim_port(port: int) -> Iterator[None]:
    """Enter this before anything is accepted there."""
    with (private_folder() / f"port-{port}").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_own_port(port: int) -> bool:
    try:
        with (private_folder() / f"port-{port}").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
