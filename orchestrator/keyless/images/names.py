"""How keyless names and marks its images."""

import hashlib
import json

from keyless.engines.engine import Engine

PREFIX = "keyless/"
TITLE_LABEL = "keyless.title"
BASICS_LABEL = "keyless.basics"  # the image, or one that it is built on, has the user, git and Node


def digest(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def reference(kind: str, inputs: object) -> str:
    return f"{PREFIX}{kind}:{digest(inputs)}"


async def image_id(engine: Engine, name: str) -> str | None:
    found = await engine.find(engine.api.inspect_image, name)
    return found["Id"] if found else None
