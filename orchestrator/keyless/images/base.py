"""Gets an image that we do not build, and pins its tag to what it first meant."""

import re
import shutil
import tempfile
from contextlib import suppress

import trio

from keyless.engines.engine import Engine, EngineRefusal
from keyless.errors import BuildError
from keyless.images import failures, names
from keyless.images.names import image_id
from keyless.images.progress import Progress

_PAUSES = (1, 2)
_FINAL = re.compile(
    r"not found|manifest unknown|denied|unauthorized|invalid|no matching|no space", re.IGNORECASE
)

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


async def find_local(engine: Engine, reference: str) -> str | None:
    found = await image_id(engine, reference)
    return found or (await image_id(engine, BOOTSTRAPPED_IMAGE) if reference == DEBIAN_IMAGE else None)


async def has_moved(engine: Engine, reference: str, used: str, *, may_pull: bool) -> str | None:
    """Where the tag now means another image than this one: "here" or "in its registry"."""
    current = await engine.find(engine.api.inspect_image, reference)
    about = current or await engine.find(engine.api.inspect_image, used) or {}
    # Podman gives a digest to every image, and names those that it made itself for localhost.
    digests = [
        each.partition("@")[2]
        for each in about.get("RepoDigests") or ()
        if not each.startswith(("localhost/", "docker.io/keyless/"))
    ]
    with suppress(EngineRefusal, BuildError):  # a registry that does not answer leaves the pin as it is
        if digests and engine.is_podman:
            # It cannot ask without pulling. A pin keeps what runs from changing meanwhile.
            if may_pull and not (current and current["Id"] != used):
                return "here" if await _pull(engine, reference, Progress(quiet=True)) != used else None
        elif digests and "@" not in reference:
            latest = await engine.call(engine.api.inspect_distribution, reference)
            if latest["Descriptor"]["digest"] not in digests:
                return "in its registry"
    return "here" if current and current["Id"] != used else None


async def fetch(engine: Engine, reference: str, progress: Progress) -> str:
    if reference.startswith(names.PREFIX):  # anyone could publish under that name
        raise BuildError(
            f"the image {reference} is not here, and keyless's own images are never pulled: build it again"
        )
    try:
        return await _pull(engine, reference, progress)
    except BuildError as error:
        if reference != DEBIAN_IMAGE:
            raise
        if not shutil.which("mmdebstrap"):
            fix = "Install mmdebstrap to make it from packages, or set KEYLESS_BASE_IMAGE to a copy of it"
            raise BuildError(f"{error}\n{fix}") from None
    return await _bootstrap(engine, progress)


async def _pull(engine: Engine, reference: str, progress: Progress) -> str:
    def follow() -> None:
        for event in engine.api.pull(reference, stream=True, decode=True):
            trio.from_thread.check_cancelled()
            if "error" in event:
                raise EngineRefusal(event["error"], None)
            trio.from_thread.run_sync(task.update, f"{event.get('status', '')} {event.get('progress', '')}")

    with progress.task(f"pulling {reference}") as task:
        for pause in (*_PAUSES, None):
            try:
                await engine.call(follow, abandon=True)
                break
            except EngineRefusal as error:
                if pause is None or _FINAL.search(str(error)):
                    cause = failures.cause_in(str(error))
                    raise BuildError(f"cannot pull the image {reference}{cause}: {error}") from None
                progress.tell(f"pulling {reference} failed, and will be tried again: {error}")
                await trio.sleep(pause)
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
