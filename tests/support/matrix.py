"""The engine and wire under test, which TEST_BACKEND and TEST_WIRE choose."""

import os
from pathlib import Path

BACKEND = os.environ.get("TEST_BACKEND", "docker")
WIRE = os.environ.get("TEST_WIRE", "auto")
IS_PODMAN = BACKEND == "podman"
IS_ROOTLESS = IS_PODMAN and os.getuid() != 0
HAS_LIMITS = not IS_ROOTLESS or Path("/sys/fs/cgroup/cgroup.controllers").exists()

VARIABLES = {"KEYLESS_BACKEND": BACKEND, "KEYLESS_WIRE": WIRE}
if not HAS_LIMITS:
    VARIABLES |= dict.fromkeys(("KEYLESS_MEMORY", "KEYLESS_CPUS", "KEYLESS_PIDS"), "0")
os.environ["CONTAINERS_REGISTRIES_CONF"] = str(Path(__file__).with_name("registries.conf"))
