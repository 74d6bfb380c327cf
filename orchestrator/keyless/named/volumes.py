"""The volume that holds a lasting /workspace. All of this is for whoever holds its place's lock."""

import shutil
from contextlib import closing

from keyless.engines.engine import Engine
from keyless.images.progress import Progress
from keyless.named.records import Place, Record
from keyless.sandbox.plan import Volume


async def claim(place: Place, record: Record, progress: Progress) -> Volume:
    place.messages.unlink(missing_ok=True)
    if record.backend == "unsafe-local":
        place.write(record)
        place.workspace.mkdir(exist_ok=True)
        name, is_new = str(place.workspace), not record.started
    else:
        with closing(await Engine.connect(record.backend)) as engine:
            await remove_leftovers(engine, record)
            exists = bool(await engine.find(engine.api.inspect_volume, record.volume))
            if record.started and not exists:
                progress.warn(f"this engine has no volume {record.volume}, so the workspace starts empty")
            place.write(record)
            if not exists:
                await engine.call(
                    engine.api.create_volume, record.volume, labels={"keyless.role": "workspace"}
                )
        name, is_new = record.volume, not (exists and record.started)
    if is_new:
        place.manifest.unlink(missing_ok=True)
    return Volume(name, is_new, record.root, place.manifest)


async def remove(place: Place) -> None:
    if (record := place.read()) and record.backend != "unsafe-local":
        with closing(await Engine.connect(record.backend)) as engine:
            await remove_leftovers(engine, record)
            await engine.find(engine.api.remove_volume, record.volume)
    shutil.rmtree(place.folder, ignore_errors=True)


async def remove_leftovers(engine: Engine, record: Record) -> None:
    """We hold the lock, so a container of ours that uses the volume has lost its owner."""
    ours = {"volume": record.volume, "label": "keyless.owner"}
    for container in await engine.call(engine.api.containers, all=True, filters=ours):
        await engine.remove(container["Id"])
