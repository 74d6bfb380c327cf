"""A container that a task describes: the agent's, or a verifier's own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from keyless.library.imaged import imaged
from keyless.spec.errors import TaskError
from keyless.spec.plan import Plan
from keyless.spec.service import IDLE, Main
from keyless.trials.config import MAIN, EnvironmentTable

COMPOSE, DOCKERFILE = "docker-compose.yaml", "Dockerfile"

_LOGS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent", "ARTIFACTS": "/logs/artifacts"}


@dataclass(frozen=True)
class Environment:
    folder: Path
    config: EnvironmentTable
    has_tests: bool = False  # in its image

    def __post_init__(self) -> None:
        if not (self.config.docker_image or self._has(DOCKERFILE) or self._has(COMPOSE)):
            raise TaskError(
                f"it needs {self.folder.name}/{DOCKERFILE}, or `docker_image` under [environment]"
            )

    def __hash__(self) -> int:
        return hash((self.folder, self.config.docker_image))

    @property
    def is_uploaded(self) -> bool:
        """Into the working folder, as no build has taken it."""
        return self.folder.is_dir() and not (self.has_tests or self._has(DOCKERFILE) or self._has(COMPOSE))

    def plan(
        self, plan: Plan, env: Mapping[str, str], variables: Mapping[str, str], *, hardened: bool = False
    ) -> Plan:
        config, image = self.config, self.config.docker_image
        source = (
            {"image": image.replace("$", "$$")} if image else {"build": "."} if self._has(DOCKERFILE) else {}
        )
        given = {
            **variables,
            "CONTEXT_DIR": str(self.folder),
            "MAIN_IMAGE_NAME": MAIN,
            "PREBUILT_IMAGE_NAME": image or "",
            "TEST_DIR": "/tests",
            "CPUS": f"{config.cpus or 0:g}",
            "MEMORY": f"{config.memory_mb or 0}M",
            **{f"ENV_{name}_PATH": path for name, path in _LOGS.items()},
            **{f"HOST_{name}_PATH": name.lower() for name in _LOGS},
        }
        main = Main(self.folder, MAIN, {MAIN: {**source, "command": list(IDLE)}}, given, env)
        megabytes = {"memory": config.memory_mb, "disk": config.storage_mb}
        limits = {
            "cpus": config.cpus,
            **{name: count and count * 1024**2 for name, count in megabytes.items()},
        }
        compose = self.folder / COMPOSE if self._has(COMPOSE) else None
        return replace(imaged(plan, main, compose, limits, hardened=hardened), workdir=config.workdir or "")

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()
