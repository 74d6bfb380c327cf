"""Runs one step in a container, and commits the result."""

import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from keyless.engines import archives
from keyless.engines.engine import ROLE_LABEL, Engine, EngineRefusal
from keyless.engines.watchdog import OWNER_LABEL
from keyless.errors import BuildError
from keyless.images import failures, hostnet, names, recipes
from keyless.images.failures import BuildLog
from keyless.images.recipes import Step
from keyless.sandbox.keeper import OOM_KILLS


async def run_step(
    engine: Engine, step: Step, parent: str, reference: str, *, lender: str | None, memory: int, log: BuildLog
) -> None:
    """`lender` is the image that the step's borrowed folder comes from."""
    api = engine.api
    before = (await engine.call(api.inspect_image, parent))["Config"] or {}
    limits = {"Memory": memory, "MemorySwap": memory} if memory else {}
    labels = {names.TITLE_LABEL: step.title}
    if step in (recipes.BASICS, recipes.DEFAULT[-1]):
        labels[names.BASICS_LABEL] = "yes"
    config = {
        "Image": parent,
        "Labels": labels,
        "Entrypoint": ["/bin/sh"],
        "Cmd": [],
        "OpenStdin": True,
        "HostConfig": {"NetworkMode": hostnet.network_mode(engine), **limits},
    }
    try:
        async with engine.container("build", config) as container:
            await engine.call(api.put_archive, container, "/", archives.pack(hostnet.build_files()))
            if step.borrowed and lender:
                async with engine.container("build", {"Image": lender, "Cmd": ["true"]}) as source:
                    await engine.call(_copy, engine, source, container, step.borrowed)
            await engine.call(api.start, container)
            if code := await _execute(
                engine, container, f"(set -e\n{step.script}\n); s=$?; rm -r {hostnet.FOLDER}; exit $s", log
            ):
                oom = await _execute(engine, container, f"{OOM_KILLS}; [ $n = 0 ]", log) == 1
                raise log.failure(step.title, code, oom=oom)
            await _commit(engine, container, reference, before)
    except EngineRefusal as error:
        raise BuildError(f"building {step.title} failed{failures.cause_in(str(error))}: {error}") from None


async def _commit(engine: Engine, container: str, reference: str, before: Mapping[str, Any]) -> None:
    # The build container's own labels would mark every container made from the image as ours.
    labels = (await engine.call(engine.api.inspect_container, container))["Config"]["Labels"]
    blank = [name for name in labels if name.startswith((OWNER_LABEL, ROLE_LABEL))]
    start = {"Entrypoint": before.get("Entrypoint") or [], "Cmd": before.get("Cmd") or ["/bin/sh"]}
    options: dict[str, Any] = {"conf": {**start, "Labels": dict.fromkeys(blank, "")}}
    if engine.is_podman:  # it ignores `conf`
        lines = [f"{key.upper()} {json.dumps(words)}" for key, words in start.items()]
        options = {"changes": [*lines, *(f'LABEL {name}=""' for name in blank)]}
    # On cgroup v1, a rootless engine cannot pause.
    await engine.call(
        engine.api.commit, container, *reference.split(":"), pause=not engine.is_rootless, **options
    )


def _copy(engine: Engine, source: str, target: str, folder: str) -> None:
    parent = folder.rpartition("/")[0]
    engine.api.put_archive(target, "/", archives.pack({}, {parent: None}))
    with archives.reading(engine, source, folder) as chunks:
        engine.api.put_archive(target, parent, chunks)


async def _execute(engine: Engine, container: str, script: str, log: BuildLog) -> int:
    # Given to the command and not to its container, the variables stay out of the image.
    created = await engine.call(
        engine.api.exec_create,
        container,
        ["/bin/sh", "-c", script],
        user="0:0",
        environment=hostnet.build_variables(),
    )
    with closing(await engine.start_exec(created["Id"])) as output:
        while frame := await output.receive():
            log.write(frame[1])
    return await engine.exit_code(created["Id"])
