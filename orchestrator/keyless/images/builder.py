"""Builds an image one step at a time. A step's image is named for its parent and its exact inputs."""

import fcntl
import hashlib
import json
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

import trio

from keyless.engines import archives
from keyless.engines.engine import Engine
from keyless.errors import BuildError
from keyless.images import base, hostnet, recipes
from keyless.images.progress import Progress, Task
from keyless.images.recipes import Step
from keyless.settings import Settings

_LAST_LINES = 15


class Builder:
    def __init__(self, engine: Engine, settings: Settings, progress: Progress) -> None:
        self._engine = engine
        self._settings = settings
        self._progress = progress

    async def sandbox_image(self) -> str:
        if reference := self._settings.image:
            if not await base.image_id(self._engine, reference):
                await base.pull(self._engine, reference, self._progress)
            return reference
        return await self.build(recipes.DEFAULT)

    async def sidecar_image(self) -> str:
        return await self.build(recipes.SIDECAR)

    async def build(self, steps: Sequence[Step]) -> str:
        engine, reference = self._engine, self._settings.base_image
        if not (parent := await base.find_base(engine, reference)):
            async with self._alone(reference):
                parent = await base.find_base(engine, reference) or await base.fetch_base(
                    engine, reference, self._progress
                )
        for step in steps:
            reference = f"keyless/{step.name}:{_digest([parent, step.script, step.env])}"
            if not (built := await base.image_id(engine, reference)):
                async with self._alone(reference):
                    built = await base.image_id(engine, reference) or await self._run(step, parent, reference)
            parent = built
        return reference

    @asynccontextmanager
    async def _alone(self, reference: str) -> AsyncIterator[None]:
        with (self._settings.state_folder("locks") / _digest(reference)).open("w") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await trio.sleep(0.2)
            yield

    async def _run(self, step: Step, parent: str, reference: str) -> str:
        engine, api = self._engine, self._engine.api
        config = {"Image": parent, "Entrypoint": ["/bin/sh"], "User": "0:0", "OpenStdin": True}
        with self._progress.task(f"building {step.title}") as task:
            async with engine.container("build", config) as container:
                await engine.call(api.put_archive, container, "/", archives.pack(hostnet.build_files()))
                await engine.call(api.start, container)
                await self._execute(container, step, reference, task)
                repository, tag = reference.split(":")
                # The build container's labels would mark every container made from the image as ours.
                clean = {
                    "Entrypoint": [],
                    "Cmd": ["/bin/sh"],
                    "Labels": {"keyless.owner": "", "keyless.role": ""},
                }
                return str((await engine.call(api.commit, container, repository, tag, conf=clean))["Id"])

    async def _execute(self, container: str, step: Step, reference: str, task: Task) -> None:
        engine = self._engine
        command = ["/bin/sh", "-c", f'/bin/sh -ec "$0" && rm -r {hostnet.FOLDER}', step.script]
        # Given to the command and not to its container, these stay out of the image.
        created = await engine.call(
            engine.api.exec_create, container, command, environment=hostnet.build_variables()
        )
        path = self._settings.state_folder("builds") / f"{reference.split('/')[1].replace(':', '-')}.log"
        lines: deque[str] = deque(maxlen=_LAST_LINES)
        with closing(await engine.start_exec(created["Id"])) as output, path.open("wb", buffering=0) as log:
            while frame := await output.receive():
                log.write(frame[1])
                lines.extend(filter(str.strip, frame[1].decode(errors="replace").splitlines()))
                task.update(lines[-1] if lines else "")
        if code := await engine.exit_code(created["Id"]):
            tail = "".join(f"\n  {line}" for line in lines)
            raise BuildError(
                f"building {step.title} failed with exit code {code}:{tail}\nThe full log is {path}"
            )


def _digest(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
