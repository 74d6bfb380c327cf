"""An engine's images."""

import json
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import IO, Any

import trio
from docker import auth
from docker.credentials.errors import StoreError
from docker.errors import DockerException
from docker.utils.build import PatternMatcher

from keyless.backends import buildlog, names
from keyless.backends.docker import building, buildnet
from keyless.backends.docker.engine import ROLE_LABEL, Engine, EngineRefusal
from keyless.backends.seam import Image, Workbench
from keyless.host.progress import Progress
from keyless.spec.errors import BuildError
from keyless.spec.service import Check
from keyless_gateway import SessionHandle

_PAUSES = (1, 2)
_FINAL = re.compile(
    r"not found|manifest unknown|denied|unauthorized|invalid|no matching|no space", re.IGNORECASE
)


class DockerImages:
    def __init__(self, engine: Engine) -> None:
        self.machine: str = engine.info["Architecture"]
        self._engine = engine
        self._api = engine.api

    async def find(self, name: str) -> Image | None:
        if not (about := await self._engine.find(self._api.inspect_image, name)):
            return None
        config = about["Config"] or {}
        env = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        user, workdir = config.get("User") or "", config.get("WorkingDir") or ""
        starts = config.get("Entrypoint") or (), config.get("Cmd") or ()
        return Image(
            name,
            about["Id"],
            env,
            user,
            workdir,
            config.get("Labels") or {},
            *starts,
            bool(config.get("OnBuild")),
            list(config.get("Volumes") or ()),
            ports=[
                int(each[:-4]) for each in config.get("ExposedPorts") or () if re.fullmatch(r"\d+/tcp", each)
            ],
            check=_check_of(config.get("Healthcheck") or about.get("Healthcheck") or {}),
        )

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
            for event in self._api.pull(reference, stream=True, decode=True, auth_config=login):
                trio.from_thread.check_cancelled()
                _raise_any_error(event)
                trio.from_thread.run_sync(
                    shown.update, f"{event.get('status', '')} {event.get('progress', '')}"
                )

        login = await self._engine.call(self._login_for, reference, progress)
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
        # Podman 4.3 ignores a tag that is given apart from the name.
        for line in (await self._engine.call(self._api.import_image_from_data, archive, name)).splitlines():
            _raise_any_error(json.loads(line))

    def _login_for(self, reference: str, progress: Progress) -> dict[str, str] | None:
        """None leaves it to the SDK. It blocks."""
        try:
            auth.get_config_header(self._api, auth.resolve_repository_name(reference)[0])
        except (DockerException, StoreError, OSError) as error:
            fix = "Install it, or remove `credsStore` from ~/.docker/config.json"
            trio.from_thread.run_sync(
                progress.warn, f"pulling with no login, as Docker's credential helper failed ({error}). {fix}"
            )
            return {}
        return None

    async def has_moved(self, reference: str, used: str, *, may_pull: bool, was_pulled: bool) -> str | None:
        engine = self._engine
        current = await engine.find(self._api.inspect_image, reference)
        about = current or await engine.find(self._api.inspect_image, used) or {}
        # Podman gives a digest to every image, and names those that it made itself for localhost.
        # With containerd's store, nothing tells a user's own image from a registry's of that name.
        digests = [
            each.partition("@")[2]
            for each in about.get("RepoDigests") or ()
            if not each.startswith(("localhost/", "docker.io/keyless/", "keyless/"))
            and (was_pulled or not engine.uses_containerd)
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

    def network(
        self, session: SessionHandle, image: str, *, is_sidecar: bool
    ) -> AbstractAsyncContextManager[tuple[str, dict[str, str]]]:
        return buildnet.open_network(self._engine, session, image, is_sidecar=is_sidecar)

    def workbench(
        self, image: Image, network: str = "", memory: int = 0, volumes: Mapping[str, str] = {}
    ) -> AbstractAsyncContextManager[Workbench]:
        return building.open_workbench(self._engine, image, network, memory, volumes)

    async def remove_caches(self) -> None:
        found = await self._engine.call(self._api.volumes, {"label": f"{ROLE_LABEL}={building.CACHE_ROLE}"})
        for volume in found["Volumes"] or ():
            with suppress(EngineRefusal):
                await self._engine.call(self._api.remove_volume, volume["Name"])

    def context_of(self, folder: Path, ignored: list[str]) -> list[str]:
        return sorted(PatternMatcher(ignored).walk(str(folder)))


def _check_of(about: Mapping[str, Any]) -> Check | None:
    interval, timeout = ((about.get(key) or 30e9) / 1e9 for key in ("Interval", "Timeout"))
    patience = (about.get("StartPeriod") or 0) / 1e9 + (about.get("Retries") or 3) * interval
    with suppress(ValueError):
        return Check.of(about["Test"], timeout, patience) if about.get("Test") else None
    return None


def _raise_any_error(event: Mapping[str, Any]) -> None:
    if message := (event.get("errorDetail") or {}).get("message") or event.get("error"):
        raise EngineRefusal(message, None)
