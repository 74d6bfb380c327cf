"""Builds an image: by running one step in a container and committing that, or from a Dockerfile."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import closing
from typing import IO, Any

import trio

from keyless.backends import buildlog, names
from keyless.backends.docker import archives
from keyless.backends.docker.engine import ROLE_LABEL, Engine, EngineRefusal
from keyless.backends.docker.watchdog import OWNER_LABEL
from keyless.backends.seam import Build
from keyless.spec.errors import BuildError
from keyless.spec.recipe import BuildStep

_HAD_NO_OOM = (
    "! grep -qs '^oom_kill [1-9]' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
)


async def run_step(
    engine: Engine, build: Build, step: BuildStep, parent: str, lender: str | None, lent: Mapping[str, bytes]
) -> None:
    api = engine.api
    before = (await engine.call(api.inspect_image, parent))["Config"] or {}
    limits = {"Memory": build.memory, "MemorySwap": build.memory} if build.memory else {}
    config = {
        "Image": parent,
        "Labels": build.labels,
        "Entrypoint": ["/bin/sh"],
        "Cmd": [],
        "OpenStdin": True,
        "HostConfig": {"NetworkMode": _network_mode(engine, build), **limits},
    }
    files = {**lent, **{path: text.encode() for path, text in step.files.items()}}
    script = f"(set -e\n{step.script}\n); s=$?; rm -r {shlex.quote(os.path.commonpath(lent))}; exit $s"
    try:
        async with engine.container("build", config) as container:
            await engine.call(api.put_archive, container, "/", archives.pack(files))
            if step.borrowed and lender:
                async with engine.container("build", {"Image": lender, "Cmd": ["true"]}) as source:
                    await engine.call(_copy, engine, source, container, step.borrowed)
            await engine.call(api.start, container)
            if code := await _execute(engine, container, script, build):
                raise build.log.failure(
                    step.title, code, oom=await _execute(engine, container, _HAD_NO_OOM, build) == 1
                )
            await _commit(engine, container, build.reference, before)
    except EngineRefusal as error:
        raise BuildError(f"building {step.title} failed{buildlog.cause_in(str(error))}: {error}") from None


async def build_dockerfile(
    engine: Engine, build: Build, context: IO[bytes], name: str, *, fresh: bool
) -> None:
    title, step, log = build.labels[names.TITLE_LABEL], "", build.log

    def follow() -> None:
        nonlocal step
        with closing(engine.build_client()) as api:
            events = api.build(
                fileobj=context,
                custom_context=True,
                dockerfile=name,
                tag=build.reference,
                buildargs=dict(build.variables),
                labels=build.labels,
                network_mode=_network_mode(engine, build),
                container_limits={"memory": build.memory, "memswap": build.memory} if build.memory else None,
                nocache=fresh,
                rm=True,
                forcerm=True,
                use_config_proxy=False,
                decode=True,
            )
            for event in events:
                trio.from_thread.check_cancelled()
                text = (event.get("stream") or event.get("error") or "").replace(log.hidden, "")
                trio.from_thread.run_sync(log.write, text.encode())
                if re.match(r"step \d+/", text, re.IGNORECASE):
                    step = f" ({text.strip()[:200]})"
                if "error" in event:
                    code = re.search(r"(?:code:|status) (\d+)\s*$", text)
                    raise log.failure(title + step, int(code[1]) if code else None)

    try:
        await engine.call(follow, abandon=True)
    except EngineRefusal as error:
        log.write(str(error).encode())
        raise log.failure(title + step, None) from None


def _network_mode(engine: Engine, build: Build) -> str:
    """Only the host's own network serves a rootless engine that has no tun."""
    has_no_tun = engine.is_rootless and engine.is_local and not os.access("/dev/net/tun", os.W_OK)
    return "host" if has_no_tun or build.needs_loopback else "" if engine.is_podman else "default"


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


async def _execute(engine: Engine, container: str, script: str, build: Build) -> int:
    # Given to the command and not to its container, the variables stay out of the image.
    argv, variables = ["/bin/sh", "-c", f"exec 2>&1; {script}"], dict(build.variables)
    created = await engine.call(engine.api.exec_create, container, argv, user="0:0", environment=variables)
    with closing(await engine.start_exec(created["Id"])) as output:
        while data := await output.receive():
            build.log.write(data)
    return await engine.exit_code(created["Id"])
