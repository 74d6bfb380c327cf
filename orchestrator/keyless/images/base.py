"""Gets an image that we do not build, and pins its tag to what it first meant."""

import shutil
import tempfile

import trio

from keyless.backends import names
from keyless.backends.seam import ImageStore
from keyless.host.progress import Progress
from keyless.spec.errors import BuildError

DEBIAN_SUITE = "trixie"
DEBIAN_IMAGE = f"debian:{DEBIAN_SUITE}-slim"
BOOTSTRAPPED_IMAGE = f"keyless/debian:{DEBIAN_SUITE}"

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
    if reference.startswith(names.PREFIX):  # anyone could publish under that name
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
