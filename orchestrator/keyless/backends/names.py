"""How keyless names and marks its images."""

import hashlib
import json

PREFIX = "keyless/"
TITLE_LABEL = "keyless.title"
BASICS_LABEL = "keyless.basics"  # the image, or one that it is built on, has the user, git and Node


def digest(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def reference(kind: str, inputs: object) -> str:
    return f"{PREFIX}{kind}:{digest(inputs)}"


def guest_volume(sidecar: str) -> str:
    return f"keyless-guest-{digest(sidecar)}"


def cache_volume(dockerfile: str, name: str) -> str:
    return f"keyless-cache-{digest([dockerfile, name])}"
