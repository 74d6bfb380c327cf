"""The host, standing in for an engine."""

import shutil
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import trio

from keyless.backends.local.places import Places
from keyless.backends.local.proxy import open_proxy
from keyless.backends.seam import ImageStore, Launch, Storage
from keyless.guest import runtime
from keyless.guest.container import Container
from keyless.host.background import open_background
from keyless.host.files import writing
from keyless.spec.errors import EngineError, UsageError, WorkspaceError
from keyless.spec.furniture import GIT_CONFIG, HOME
from keyless_gateway import SessionHandle, SocketStream, ungrouped
from keyless_policies.options import WORKSPACE

_NO_ENGINE = "this needs a container engine, and the backend is unsafe-local"


class _Stream(SocketStream):
    complaints = b""


class LocalBackend:
    """A volume is a folder, and its name the path."""

    shows_inodes = False

    @property
    def images(self) -> ImageStore:
        raise UsageError(_NO_ENGINE)

    async def start(self, stack: AsyncExitStack, launch: Launch, session: SessionHandle) -> Container:
        if launch.services:
            raise UsageError(f"services: {_NO_ENGINE}")
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="keyless-", ignore_cleanup_errors=True)
        )
        variables, settings_folder = await stack.enter_async_context(open_proxy(session))
        places = Places(Path(folder), shared := _shared(launch.storage), settings_folder)
        container = await _container(stack, places)
        if await container.guest.why_not_ready():
            if shared.keys() - {WORKSPACE, HOME} or launch.plan.recipe:
                raise WorkspaceError(
                    "this system lets unsafe-local make no mount namespace, so it has no folder but /workspace"
                )
            places.has_view = False
            container = await _container(stack, places)
        if problem := await container.guest.why_not_ready():
            raise EngineError(f"the guest did not start: {problem}")
        container.env = {**variables, "GIT_CONFIG_SYSTEM": places.locate(GIT_CONFIG)}
        for path, content in launch.furniture.system_files.items():
            if places.is_moved(path):
                await container.guest.write(path, content)
        return container

    async def output_of(self, image: str, script: str) -> bytes | None:
        done = await trio.run_process(
            ["/bin/sh", "-c", script], cwd="/", capture_stdout=True, capture_stderr=True, check=False
        )
        return None if done.returncode else done.stdout

    async def has_volume(self, name: str) -> bool:
        return Path(name).is_dir()

    async def create_volume(self, name: str) -> None:
        with writing(Path(name)):
            Path(name).mkdir(exist_ok=True)

    async def remove_volume(self, name: str) -> None:
        for path in Path(name).parent.glob(f"{Path(name).name}*"):
            shutil.rmtree(path, ignore_errors=True)

    @asynccontextmanager
    async def reading(self, storage: Storage, sidecar: str) -> AsyncIterator[Container]:
        with ungrouped():
            async with AsyncExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="keyless-")))
                (places := Places(folder, _shared(storage), folder)).has_view = False
                yield await _container(stack, places)

    async def remove_sandbox(self, run_id: str) -> None:
        """Its guest ended with its owner."""

    async def remove_orphans(self) -> list[str]:
        raise UsageError(_NO_ENGINE)

    def describe(self) -> tuple[str, int]:
        raise UsageError(_NO_ENGINE)


def _shared(storage: Storage) -> Mapping[str, Path]:
    volumes = {target: Path(name) for target, name in storage.volumes.items()}
    return volumes | {mount.target: mount.source for mount in storage.mounts}


async def _container(stack: AsyncExitStack, places: Places) -> Container:
    async def remove() -> None:
        """At the end of its input, the guest ends all that it started."""
        stream.close()
        with trio.move_on_after(15, shield=True):
            await process.wait()
        process.kill()

    near, far = socket.socketpair()
    stream = _Stream(trio.socket.from_stdlib_socket(near))
    with far:
        argv, own = runtime.local_argv(places.view()), {"HOME": str(places.home)}
        process = await trio.lowlevel.open_process(
            argv, stdin=far, stdout=far, stderr=subprocess.DEVNULL, env=own, cwd="/", start_new_session=True
        )
    stack.push_async_callback(remove)
    background = await stack.enter_async_context(open_background())
    return Container(stream, background, remove=remove, locate=places.locate)
