"""A shell that waits for an owner to die with its mounts not looked over, and then has that done."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from keyless import backends
from keyless.host.files import try_lock
from keyless.host.progress import Progress
from keyless.library.named import settling, volumes
from keyless.library.named.records import Place
from keyless.spec.settings import Settings
from keyless_policies.errors import KeylessError


@contextmanager
def appointed(settings: Settings, place: Place, *, is_needed: bool) -> Iterator[None]:
    if not is_needed:
        yield
        return
    program = [sys.executable, "-P", "-m", __name__, settings.state_dir, settings.base_image, place.folder]
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || exec "$@"', "keyless", *map(str, program)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=backends.helper_environment("GIT_CONFIG_"),
        cwd="/",
        start_new_session=True,
    ) as heir:
        try:
            yield
        finally:
            with suppress(OSError):
                heir.communicate(b"\n")


async def inherit(place: Place, settings: Settings, progress: Progress) -> None:
    """Unless its owner is alive."""
    with try_lock(place.lock) as held:
        try:
            if held and (record := place.read()):
                await settling.settle(place, settings, progress, copies_out=False)
                if record.unnamed and settling.is_settled(place):
                    await volumes.remove(place, settings)
        except KeylessError as error:
            progress.warn(str(error))


async def _main(state: str, base_image: str, folder: str) -> None:
    await trio.sleep(0.1)  # the owner's lock may outlast its pipe by a moment
    await inherit(
        Place(Path(folder)), Settings(state_dir=Path(state), base_image=base_image), Progress(quiet=True)
    )


if __name__ == "__main__":
    trio.run(_main, sys.argv[1], sys.argv[2], sys.argv[3])
