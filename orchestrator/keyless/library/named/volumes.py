"""The volume that holds a lasting /workspace. All of this is for whoever holds its place's lock."""

import shutil

from keyless import backends
from keyless.host.progress import Progress
from keyless.library.named.records import Place, Record
from keyless.spec.plan import Volume
from keyless.spec.settings import Settings


def name_of(place: Place, record: Record) -> str:
    return str(place.workspace) if record.backend == backends.LOCAL else record.volume


async def claim(place: Place, record: Record, settings: Settings, progress: Progress) -> Volume | None:
    """A plain run needs one only to copy it out."""
    for path in (place.messages, *place.sockets()):
        path.unlink(missing_ok=True)
    if record.unnamed and not settings.copy_out:
        record.volume = ""
        place.write(record)
        return None
    async with backends.connect(settings, record.backend) as backend:
        exists = await backend.has_volume(name := name_of(place, record))
        if record.started and not exists:
            progress.warn(f"this engine has no volume {name}, so the workspace starts empty")
        place.write(record)
        if not exists:
            await backend.create_volume(name)
    if is_new := not (exists and record.started):
        for name_of_file in ("manifest.json", "git.json"):
            (place.folder / name_of_file).unlink(missing_ok=True)
    return Volume(name, is_new, 0 if record.root else record.uid, record.image)


async def remove(place: Place, settings: Settings) -> None:
    if (record := place.read()) and record.volume:
        async with backends.connect(settings, record.backend) as backend:
            await backend.remove_volume(name_of(place, record))
    shutil.rmtree(place.folder, ignore_errors=True)
