"""Gets an image that we do not build: from the engine, from a registry, or from Debian's packages."""

import shutil
import tempfile

import trio

from keyless.engines.engine import Engine, EngineRefusal
from keyless.errors import BuildError
from keyless.images.progress import Progress

DEBIAN_SUITE = "trixie"
DEBIAN_IMAGE = f"debian:{DEBIAN_SUITE}-slim"
BOOTSTRAPPED_IMAGE = f"keyless/debian:{DEBIAN_SUITE}"

# The host's own names and resolver have no place in an image.
_BOOTSTRAP = [
    *("mmdebstrap", "--variant=apt", "--format=tar"),
    '--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname"',
    DEBIAN_SUITE,
]


async def image_id(engine: Engine, reference: str) -> str | None:
    found = await engine.find(engine.api.inspect_image, reference)
    return found["Id"] if found else None


async def find_base(engine: Engine, reference: str) -> str | None:
    found = await image_id(engine, reference)
    return found or (await image_id(engine, BOOTSTRAPPED_IMAGE) if reference == DEBIAN_IMAGE else None)


async def fetch_base(engine: Engine, reference: str, progress: Progress) -> str:
    try:
        return await pull(engine, reference, progress)
    except BuildError as error:
        if reference != DEBIAN_IMAGE:
            raise
        if not shutil.which("mmdebstrap"):
            fix = "Install mmdebstrap to make it from packages, or set KEYLESS_BASE_IMAGE to a copy of it"
            raise BuildError(f"{error}\n{fix}") from None
    return await _bootstrap(engine, progress)


async def pull(engine: Engine, reference: str, progress: Progress) -> str:
    def follow() -> None:
        for event in engine.api.pull(reference, stream=True, decode=True):
            trio.from_thread.check_cancelled()
            if "error" in event:
                raise EngineRefusal(event["error"], None)
            trio.from_thread.run_sync(task.update, f"{event.get('status', '')} {event.get('progress', '')}")

    try:
        with progress.task(f"pulling {reference}") as task:
            await engine.call(follow)
    except EngineRefusal as error:
        raise BuildError(f"cannot pull the image {reference}: {error}") from None
    return str((await engine.call(engine.api.inspect_image, reference))["Id"])


async def _bootstrap(engine: Engine, progress: Progress) -> str:
    with (
        progress.task("making Debian from its packages, as no registry answers"),
        tempfile.TemporaryFile() as archive,
    ):
        done = await trio.run_process(_BOOTSTRAP, stdout=archive, capture_stderr=True, check=False)
        if done.returncode:
            raise BuildError(
                f"mmdebstrap exited with {done.returncode}:\n{done.stderr.decode(errors='replace')[-2000:]}"
            )
        archive.seek(0)
        repository, tag = BOOTSTRAPPED_IMAGE.split(":")
        await engine.call(engine.api.import_image_from_data, archive, repository, tag)
    return str((await engine.call(engine.api.inspect_image, BOOTSTRAPPED_IMAGE))["Id"])
