"""Where Podman needs other words than Docker for the same container."""

import hashlib
import resource
from pathlib import Path
from typing import Any

import platformdirs

from keyless.host.files import write_whole
from keyless_gateway import private_folder

_PROXY_VARIABLES = [
    spelling
    for name in ("http", "https", "ftp", "no")
    for spelling in (f"{name}_proxy", f"{name.upper()}_PROXY")
]
_MOST_OF_EACH = 1024**2


def adapted(config: dict[str, Any], *, is_local: bool, is_rootless: bool) -> dict[str, Any]:
    host = dict(config["HostConfig"])
    host["SecurityOpt"] = [_as_path(option, is_local) for option in host.get("SecurityOpt", ())]
    host.setdefault("PidsLimit", 0 if is_rootless else -1)
    if is_local:
        host["Ulimits"] = [
            *host.get("Ulimits", ()),
            *({"Name": name, "Soft": count, "Hard": count} for name, count in _ulimits().items()),
        ]
    # It would pass in its own proxy variables, passwords and all.
    asked = {entry.partition("=")[0] for entry in config.get("Env", ())}
    return {
        **config,
        "HostConfig": host,
        "StopSignal": "9",
        "UnsetEnv": [name for name in (*_PROXY_VARIABLES, "container", "TERM") if name not in asked],
    }


def _ulimits() -> dict[str, int]:
    """Its defaults can be more than this machine lets it ask for."""
    processes = min(_hard_limit(resource.RLIMIT_NPROC), int(Path("/proc/sys/kernel/pid_max").read_text()))
    return {"nofile": _hard_limit(resource.RLIMIT_NOFILE), "nproc": processes}


def _hard_limit(kind: int) -> int:
    return count if 0 < (count := resource.getrlimit(kind)[1]) < _MOST_OF_EACH else _MOST_OF_EACH


def _as_path(option: str, is_local: bool) -> str:
    """It takes a seccomp profile only as a file. Its virtual machine shares the home folder."""
    if not option.startswith("seccomp={"):
        return option
    profile = option.removeprefix("seccomp=").encode()
    folder = private_folder() if is_local else platformdirs.user_state_path("keyless", ensure_exists=True)
    if not (path := Path(folder, f"seccomp-{hashlib.sha256(profile).hexdigest()[:16]}.json")).exists():
        write_whole(path, profile)
    return f"seccomp={path}"
