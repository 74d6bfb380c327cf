"""Lists and removes the images that keyless made."""

from collections.abc import Collection
from dataclasses import replace

from keyless.backends import names
from keyless.backends.seam import Image, ImageStore
from keyless.images import base


async def list_images(store: ImageStore) -> list[tuple[Image, str]]:
    """Each with what it holds. Newest first, so that each comes before those it was built on."""
    found, pin = [], f"{names.PREFIX}pin:"
    for image in sorted(await store.all(), key=lambda image: -image.created):
        title = image.labels.get(names.TITLE_LABEL)
        ours = [tag for tag in image.tags if tag.startswith(names.PREFIX)]
        others = ", ".join(tag for tag in image.tags if not tag.startswith(pin))
        for name in ours if image.tags or not title else [image.id]:
            found.append(
                (replace(image, name=name), title if title and not name.startswith(pin) else f"base {others}")
            )
    return found


async def prune(store: ImageStore, kept: Collection[str | None], *, dry_run: bool) -> list[tuple[Image, str]]:
    """Returns those removed. An image that a container uses stays."""
    used, kept = await store.in_use(), {*kept, base.BOOTSTRAPPED_IMAGE}
    if not dry_run:
        await store.remove_caches()
    return [
        (image, title)
        for image, title in await list_images(store)
        if image.name not in kept and image.id not in used and (dry_run or await store.remove(image.name))
    ]
