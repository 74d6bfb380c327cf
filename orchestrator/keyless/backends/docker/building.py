"""The container in which a build's step runs, and from which its image is made."""

import base64
import io
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import IO, Any

from keyless.backends import buildlog
from keyless.backends.buildlog import BuildLog
from keyless.backends.docker import archives, seccomp
from keyless.backends.docker.engine import ROLE_LABEL, Engine, EngineRefusal
from keyless.backends.docker.watchdog import OWNER_LABEL
from keyless.backends.seam import Image
from keyless.guest.program.sidecar import ADDRESS
from keyless.spec.command import Command
from keyless.spec.errors import BuildError

CACHE_ROLE = "build-cache"

_FOLDER, _LINK = 1 << 31, 1 << 27  # in Go's file modes
_NAME_FILES = f"echo 'nameserver {ADDRESS}' >/etc/resolv.conf; echo '127.0.0.1 localhost' >/etc/hosts"


@asynccontextmanager
async def open_workbench(
    engine: Engine, image: Image, network: str, memory: int, volumes: Mapping[str, str]
) -> AsyncIterator["DockerWorkbench"]:
    for name in filter(None, volumes.values()):
        await engine.ensure_volume(name, {ROLE_LABEL: CACHE_ROLE})
    config = {
        "Image": image.id,
        "Labels": image.labels,
        "Env": [f"{name}={value}" for name, value in image.env.items()],
        "User": image.user,
        "WorkingDir": image.workdir,
        "Entrypoint": ["/bin/sh"],
        "Cmd": [],
        "OpenStdin": True,
        "HostConfig": {
            "NetworkMode": f"container:{network}" if network else "none",
            "SecurityOpt": [seccomp.profile(["SYS_CHROOT"])],
            "Mounts": [
                {"Type": "volume", "Source": name, "Target": target, "VolumeOptions": {"NoCopy": True}}
                for target, name in volumes.items()
            ],
            **({"Memory": memory, "MemorySwap": memory} if memory else {}),
        },
    }
    try:
        async with engine.container("build", config) as container:
            bench = DockerWorkbench(engine, container, image, bool(network))
            if volumes:  # until then, Podman would put files beneath them
                await bench.start()
            yield bench
    except EngineRefusal as error:
        if "/bin/sh" in str(error):
            raise BuildError(
                "a step needs a /bin/sh, which its image lacks. To run such an image as it is, build it yourself "
                "and pass --image"
            ) from None
        raise BuildError(f"a build's container failed{buildlog.cause_in(str(error))}: {error}") from None


@dataclass
class DockerWorkbench:
    _engine: Engine
    container: str
    _image: Image
    _lacks_names: bool
    _is_started: bool = False

    async def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            await self._engine.call(self._engine.api.start, self.container)

    async def run(self, command: Command, log: BuildLog) -> int:
        engine = self._engine
        await self.start()
        if engine.is_podman and self._lacks_names:  # Docker shares the sidecar's two files
            self._lacks_names = False
            await self.run(Command(["/bin/sh", "-c", _NAME_FILES]), log)
        # Given to the command and not to its container, the variables stay out of the image.
        created = await engine.call(
            engine.api.exec_create,
            self.container,
            ["/bin/sh", "-c", 'exec "$@" 2>&1 </dev/null', "-", *command.argv],
            user=command.user or "0",
            environment=dict(command.env),
            workdir=command.cwd or "/",
        )
        with closing(await engine.start_exec(created["Id"])) as output:
            while data := await output.receive():
                log.write(data)
            log.write(output.complaints)
        return await engine.exit_code(created["Id"])

    async def is_folder(self, path: str, *, by_a_link: bool = True) -> bool:
        def mode_of(path: str) -> int:
            with self._engine.api.head(
                archives.url(self._engine, self.container), params={"path": path}
            ) as answer:
                about = json.loads(
                    base64.urlsafe_b64decode(answer.headers.get("X-Docker-Container-Path-Stat", "e30="))
                )
            mode = int(about.get("mode", 0)) if answer.ok else 0
            return (
                mode_of(about["linkTarget"])
                if by_a_link and mode & _LINK and about["linkTarget"] not in ("", path)
                else mode
            )

        return bool(await self._engine.call(mode_of, path) & _FOLDER)

    async def read(self, path: str) -> bytes:
        return await archives.read_small_file(self._engine, self.container, path)

    async def get(self, path: str, file: IO[bytes]) -> bool:
        def fetch() -> bool:
            with archives.reading(self._engine, self.container, path) as chunks:
                file.writelines(chunks)
            file.seek(0)
            return True

        return bool(await self._engine.find(fetch))

    async def put(self, archive: IO[bytes], folder: str = "/") -> None:
        def send(folder: str, content: IO[bytes]) -> None:
            options = {"path": folder, "copyUIDGID": "false"}
            api._raise_for_status(
                api.put(archives.url(self._engine, self.container), params=options, data=content)
            )

        api = self._engine.api
        if not await self.is_folder(folder):
            await self._engine.call(send, "/", io.BytesIO(archives.pack({}, {folder: None})))
        await self._engine.call(send, folder, archive)

    async def commit(self, reference: str) -> str:
        engine, image = self._engine, self._image
        # The build container's own labels would mark every container made from the image as ours.
        labels = (await engine.call(engine.api.inspect_container, self.container))["Config"]["Labels"]
        blank = [name for name in labels if name.startswith((OWNER_LABEL, ROLE_LABEL))]
        start = {
            "Entrypoint": list(image.entrypoint),
            "Cmd": list(image.cmd or (() if image.entrypoint else ["/bin/sh"])),
        }
        options: dict[str, Any] = {"conf": {**start, "Labels": dict.fromkeys(blank, "")}}
        if engine.is_podman:  # it ignores `conf`
            lines = [f"{key.upper()} {json.dumps(words)}" for key, words in start.items()]
            options = {"changes": [*lines, *(f'LABEL {name}=""' for name in blank)]}
        # On cgroup v1, a rootless engine cannot pause.
        pause = self._is_started and not engine.is_rootless
        made = await engine.call(
            engine.api.commit, self.container, *reference.split(":"), pause=pause, **options
        )
        return str(made["Id"])
