"""The seam, over Docker's API."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from keyless.backends.docker import helpers, orphans, starting, watchdog
from keyless.backends.docker.engine import ROLE_LABEL, Engine
from keyless.backends.docker.images import DockerImages
from keyless.backends.seam import Launch, Storage
from keyless.guest import runtime
from keyless.guest.container import Container
from keyless.host.background import open_background
from keyless_gateway import SessionHandle, ungrouped


class DockerBackend:
    def __init__(self, engine: Engine) -> None:
        self.images = DockerImages(engine)
        self.shows_inodes = engine.is_local
        self._engine = engine

    async def start(self, stack: AsyncExitStack, launch: Launch, session: SessionHandle) -> Container:
        return await starting.start(self._engine, stack, launch, session)

    async def output_of(self, image: str, script: str) -> bytes | None:
        return await helpers.output_of(self._engine, image, ["/bin/sh", "-c", script])

    async def has_volume(self, name: str) -> bool:
        engine, ours = self._engine, {"volume": name, "label": watchdog.OWNER_LABEL}
        for container in await engine.call(engine.api.containers, all=True, filters=ours):
            await engine.remove(container["Id"])
        return bool(await engine.find(engine.api.inspect_volume, name))

    async def create_volume(self, name: str) -> None:
        await self._engine.call(self._engine.api.create_volume, name, labels={ROLE_LABEL: "workspace"})

    async def remove_volume(self, name: str) -> None:
        engine = self._engine
        found = (await engine.call(engine.api.volumes, {"name": name}))["Volumes"] or ()
        for each in sorted((each["Name"] for each in found if each["Name"].startswith(name)), reverse=True):
            if await self.has_volume(each):
                await engine.find(engine.api.remove_volume, each)

    @asynccontextmanager
    async def reading(self, storage: Storage, sidecar: str) -> AsyncIterator[Container]:
        engine, mounts, argv = self._engine, helpers.mounts_of(storage), runtime.guest_argv()
        with ungrouped():
            async with (
                helpers.started(engine, sidecar, argv, ["DAC_OVERRIDE", "CHOWN"], mounts) as (helper, stream),
                open_background() as background,
            ):
                container = Container(stream, background, remove=partial(engine.remove, helper))
                container.is_reader = True
                yield container

    async def remove_sandbox(self, run_id: str) -> None:
        await self._engine.remove(f"keyless-{run_id}")

    async def remove_orphans(self) -> list[str]:
        return await orphans.remove_orphans(self._engine)

    def describe(self) -> tuple[str, int]:
        engine = self._engine
        kind = ("rootless " if engine.is_rootless else "") + ("Podman" if engine.is_podman else "Docker")
        found = f"{kind} {engine.info['ServerVersion']} at {engine.address}"
        if engine.info["Driver"] == "vfs":
            found += ". Its storage driver is vfs, which copies the image at every start: switch to overlay"
        if engine.remaps_users:
            found += ". It has userns-remap, so use --copy and not --mount"
        helper = engine.api._auth_configs.creds_store
        if helper and not shutil.which(program := f"docker-credential-{helper}"):
            found += f". Pulls have no login, as {program} is missing: install it, or unset `credsStore`"
        return found, engine.info["MemTotal"]
