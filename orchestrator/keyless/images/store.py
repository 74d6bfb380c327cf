"""Lists and removes the images that keyless made."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from keyless.engines.engine import Engine, EngineRefusal
from keyless.images import base, names


@dataclass(frozen=True)
class Image:
    name: str
    id: str
    title: str
    size: int
    created: int


async def list_images(engine: Engine) -> list[Image]:
    """Newest first, so that each comes before those it was built on."""
    found = []
    for about in await engine.call(engine.api.images):
        title = (about.get("Labels") or {}).get(names.TITLE_LABEL)
        tags = [
            re.sub(r"^(localhost|docker\.io)/", "", tag)
            for tag in about.get("RepoTags") or ()
            if tag != "<none>:<none>"
        ]
        ours = [tag for tag in tags if tag.startswith(names.PREFIX)]
        others = ", ".join(tag for tag in tags if not tag.startswith(f"{names.PREFIX}pin:"))
        for name in ours if tags or not title else [about["Id"]]:
            is_pin = name.startswith(f"{names.PREFIX}pin:") or not title
            found.append(
                Image(
                    name,
                    about["Id"],
                    f"base {others}" if is_pin else str(title),
                    about["Size"],
                    about["Created"],
                )
            )
    return sorted(found, key=lambda image: -image.created)


async def prune(engine: Engine, kept: Collection[str | None], *, dry_run: bool) -> list[Image]:
    """Returns those removed. An image that a container uses stays."""
    used = {container["ImageID"] for container in await engine.call(engine.api.containers, all=True)}
    removed = []
    for image in await list_images(engine):
        if image.name not in {*kept, base.BOOTSTRAPPED_IMAGE} and image.id not in used:
            with suppress(EngineRefusal):
                if not dry_run:
                    await engine.call(engine.api.remove_image, image.name)
                removed.append(image)
    return removed
