"""Turns an Inspect task's sandbox files into a plan."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile
from pydantic import BaseModel

from keyless.library.imaged import imaged
from keyless.library.options import make_plan
from keyless.spec.plan import Plan
from keyless.spec.service import IDLE, Main
from keyless_policies import yamlfile

POLICY = "keyless.yaml"
IMAGE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")

_HAS_SERVICES = re.compile(rb"""^(\xef\xbb\xbf)?["']?services["']?\s*:""", re.MULTILINE)
_IMAGE_OPTIONS = {"image", "base", "from", "dockerfile", "install", "agent"}


def plan_of(config: BaseModel | str | None, metadata: Mapping[str, object]) -> Plan:
    """A Dockerfile or Compose file takes the policy beside it, and a policy that names no image takes such a file."""
    options: dict[str, Any] = (
        config.model_dump() if isinstance(config, BaseModel) and not isinstance(config, ComposeConfig) else {}
    )
    file, policy = options.pop("file", None), options.pop("policy", None)
    if isinstance(config, str):
        file, policy = (config, None) if _describes_images(config) else (None, config)
    folder = Path(file or (policy if isinstance(policy, str) else "") or "-").absolute().parent
    if policy is None and (file or isinstance(config, ComposeConfig)) and (folder / POLICY).is_file():
        policy = str(folder / POLICY)
    plan = make_plan(policy, options)
    if not file and isinstance(config, str) and not names_an_image(plan):
        file = next((folder / name for name in IMAGE_FILES if (folder / name).is_file()), None)
    variables = {
        f"SAMPLE_METADATA_{str(key).replace(' ', '_').upper()}": str(value) for key, value in metadata.items()
    }
    if isinstance(config, ComposeConfig):
        services = config.model_dump(mode="json", by_alias=True, exclude_none=True)["services"]
        return imaged(plan, Main(folder, "", services), None, {})
    if not file:
        return plan
    if is_dockerfile(str(file)):
        service = {
            "build": {"context": ".", "dockerfile": Path(file).name.replace("$", "$$")},
            "command": list(IDLE),
        }
        return imaged(plan, Main(folder, "", {"default": service}), None, {})
    return imaged(
        plan, Main(folder, "", {}, variables, within=_package_of(folder)), Path(file).absolute(), {}
    )


def names_an_image(plan: Plan) -> bool:
    return bool(plan.main or _IMAGE_OPTIONS & plan.configuration.origins.keys())


def _package_of(folder: Path) -> Path | None:
    """A task is Python that already runs on the host, so its files may name any others of its package."""
    return next((each for each in folder.resolve().parents[::-1] if (each / "__init__.py").is_file()), None)


def _describes_images(file: str) -> bool:
    return bool(
        is_dockerfile(file)
        or is_compose_yaml(file)
        or _HAS_SERVICES.search(yamlfile.read_file(Path(file), file))
    )
