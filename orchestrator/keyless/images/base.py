"""Gets an image that we do not build, and pins its tag to what it first meant."""

import io
import re
import shutil
import tempfile
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import trio

from keyless.backends import names
from keyless.backends.seam import Image, ImageStore
from keyless.host.progress import Progress
from keyless.spec.errors import BuildError
from keyless_policies.addresses import Scope, scope_of

DEBIAN_SUITE = "trixie"
DEBIAN_IMAGE = f"debian:{DEBIAN_SUITE}-slim"
BOOTSTRAPPED_IMAGE = f"keyless/debian:{DEBIAN_SUITE}"
_EMPTY_IMAGE = "keyless/scratch:empty"

# The host's own names and resolver have no place in an image.
_BOOTSTRAP = [
    *("mmdebstrap", "--variant=apt", "--format=tar"),
    '--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname"',
    DEBIAN_SUITE,
]


def pin_of(reference: str) -> str:
    return names.reference("pin", reference)


async def image_id(store: ImageStore, name: str) -> str | None:
    return found.id if (found := await store.find(name)) else None


async def find_local(store: ImageStore, reference: str) -> str | None:
    found = await image_id(store, reference)
    return found or (await image_id(store, BOOTSTRAPPED_IMAGE) if reference == DEBIAN_IMAGE else None)


async def fetch(store: ImageStore, reference: str, progress: Progress) -> None:
    if re.sub(r"^([\w-]+\.)?docker\.io/", "", reference.lower()).startswith(
        names.PREFIX
    ):  # anyone could publish under that name
        raise BuildError(
            f"the image {reference} is not here, and keyless's own images are never pulled: build it again"
        )
    try:
        await store.pull(reference, progress)
    except BuildError as error:
        if reference != DEBIAN_IMAGE:
            raise
        if not shutil.which("mmdebstrap"):
            fix = "Install mmdebstrap to make it from packages, or set KEYLESS_BASE_IMAGE to a copy of it"
            raise BuildError(f"{error}\n{fix}") from None
        await _bootstrap(store, progress)


async def scratch(store: ImageStore) -> Image:
    if not await store.find(_EMPTY_IMAGE):
        await store.load(io.BytesIO(bytes(1024)), _EMPTY_IMAGE)
    image = await store.find(_EMPTY_IMAGE)
    assert image
    return image


async def refuse_private_registry(reference: str) -> None:
    """A pull is the engine's, and so would pass the gateway by."""
    place, is_named, _ = reference.partition("/")
    if not (is_named and re.search(r"[.:A-Z]|^localhost$", place)):
        return
    with suppress(OSError, ValueError):  # then only the engine's proxy can find it
        for *_, found in await trio.socket.getaddrinfo(urlsplit(f"//{place}").hostname, None):
            if scope_of(ip_address(found[0])) is not Scope.PUBLIC:
                raise BuildError(
                    f"{reference} is in a registry at a private address, which a Dockerfile or task cannot make the "
                    "engine reach. If you trust it, pull it yourself first"
                )


async def _bootstrap(store: ImageStore, progress: Progress) -> None:
    with (
        progress.activity("making Debian from its packages, as no registry answers"),
        tempfile.TemporaryFile() as archive,
    ):
        done = await trio.run_process(_BOOTSTRAP, stdout=archive, capture_stderr=True, check=False)
        if done.returncode:
            raise BuildError(
                f"mmdebstrap exited with {done.returncode}:\n{done.stderr.decode(errors='replace')[-2000:]}"
            )
        archive.seek(0)
        await store.load(archive, BOOTSTRAPPED_IMAGE)
