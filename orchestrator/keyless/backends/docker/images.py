"""An engine's images."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import trio
from docker.utils.build import exclude_paths

from keyless.backends import buildlog, names
from keyless.backends.docker import building
from keyless.backends.docker.engine import Engine, EngineRefusal
from keyless.backends.seam import Build, Image
from keyless.host.progress import Progress
from keyless.spec.errors import BuildError
from keyless.spec.recipe import BuildStep

_PAUSES = (1, 2)
_FINAL = re.compile(
    r"not found|manifest unknown|denied|unauthorized|invalid|no matching|no space", re.IGNORECASE
)


class DockerImages:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._api = engine.api

    async def find(self, name: str) -> Image | None:
        if not (about := await self._engine.find(self._api.inspect_image, name)):
            return None
        config = about["Config"] or {}
        env = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        user, workdir = config.get("User") or "", config.get("WorkingDir") or ""
        return Image(name, about["Id"], env, user, workdir, config.get("Labels") or {})

    async def all(self) -> list[Image]:
        return [
            Image(
                about["Id"],
                about["Id"],
                labels=about.get("Labels") or {},
                tags=[
                    re.sub(r"^(localhost|docker\.io)/", "", tag)
                    for tag in about.get("RepoTags") or ()
                    if tag != "<none>:<none>"
                ],
                size=about["Size"],
                created=about["Created"],
            )
            for about in await self._engine.call(self._api.images)
        ]

    async def in_use(self) -> set[str]:
        return {each["ImageID"] for each in await self._engine.call(self._api.containers, all=True)}

    async def tag(self, image: str, name: str) -> None:
        await self._engine.call(self._api.tag, image, *name.split(":"), force=True)

    async def remove(self, name: str) -> bool:
        with suppress(EngineRefusal):
            await self._engine.call(self._api.remove_image, name)
            for ending in ("-whole", ""):
                with suppress(EngineRefusal):
                    await self._engine.call(self._api.remove_volume, names.guest_volume(name) + ending)
            return True
        return False

    async def pull(self, reference: str, progress: Progress) -> str:
        def follow() -> None:
            for event in self._api.pull(reference, stream=True, decode=True):
                trio.from_thread.check_cancelled()
                if "error" in event:
                    raise EngineRefusal(event["error"], None)
                trio.from_thread.run_sync(
                    shown.update, f"{event.get('status', '')} {event.get('progress', '')}"
                )

        with progress.activity(f"pulling {reference}") as shown:
            for pause in (*_PAUSES, None):
                try:
                    await self._engine.call(follow, abandon=True)
                    break
                except EngineRefusal as error:
                    if pause is None or _FINAL.search(str(error)):
                        cause = buildlog.cause_in(str(error))
                        raise BuildError(f"cannot pull the image {reference}{cause}: {error}") from None
                    progress.tell(f"pulling {reference} failed, and will be tried again: {error}")
                    await trio.sleep(pause)
        return str((await self._engine.call(self._api.inspect_image, reference))["Id"])

    async def load(self, archive: IO[bytes], name: str) -> None:
        await self._engine.call(self._api.import_image_from_data, archive, *name.split(":"))

    async def has_moved(self, reference: str, used: str, *, may_pull: bool) -> str | None:
        engine = self._engine
        current = await engine.find(self._api.inspect_image, reference)
        about = current or await engine.find(self._api.inspect_image, used) or {}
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
                    return "here" if await self.pull(reference, Progress(quiet=True)) != used else None
            elif digests and "@" not in reference:
                latest = await engine.call(self._api.inspect_distribution, reference)
                if latest["Descriptor"]["digest"] not in digests:
                    return "in its registry"
        return "here" if current and current["Id"] != used else None

    async def run_step(
        self, build: Build, step: BuildStep, parent: str, lender: str | None, lent: Mapping[str, bytes]
    ) -> None:
        await building.run_step(self._engine, build, step, parent, lender, lent)

    async def build(self, build: Build, context: IO[bytes], dockerfile: str, *, fresh: bool) -> None:
        await building.build_dockerfile(self._engine, build, context, dockerfile, fresh=fresh)

    def context_of(self, dockerfile: Path, ignored: list[str]) -> list[str]:
        return sorted(exclude_paths(str(dockerfile.absolute().parent), ignored, dockerfile.name))
