"""The engine's API, as calls that trio can wait for."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

import trio
from docker.errors import APIError, DockerException

from keyless.backends.docker import clients, podman, watchdog
from keyless.backends.docker.attach import Attachment, open_attachment
from keyless.spec.errors import EngineError

ROLE_LABEL = "keyless.role"
_REMOVE_SECONDS = 30


class EngineRefusal(EngineError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Engine:
    def __init__(self, backend: str, runtime: str | None) -> None:
        """It blocks."""
        self.backend = backend
        self.api, self.address = clients.open_client(backend, runtime)
        self.info: Mapping[str, Any] = self.api.info()
        self.is_podman = "BuildahVersion" in self.info
        options = self.info.get("SecurityOptions") or ()
        self.is_rootless = bool(self.info.get("Rootless")) or "name=rootless" in options
        self.remaps_users = "name=userns" in options
        self.uses_containerd = "io.containerd.snapshotter" in str(self.info.get("DriverStatus"))
        self._threads = trio.CapacityLimiter(clients.THREADS)
        if self.info.get("DockerRootDir", "").startswith("/var/snap/"):
            raise EngineError(
                "this Docker is a snap, whose confinement keeps our containers from starting and from your folders: "
                "replace it with the docker.io package, or pass --backend podman"
            )
        if self.is_podman and int(self.info["ServerVersion"].split(".")[0]) < 4:
            raise EngineError(f"Podman {self.info['ServerVersion']} is too old: install version 4 or newer")

    @classmethod
    async def connect(cls, backend: str, runtime: str | None = None) -> Self:
        try:
            return await trio.to_thread.run_sync(cls, backend, runtime, abandon_on_cancel=True)
        except (DockerException, OSError) as error:
            raise EngineError(f"the engine does not answer as it should: {error}") from error

    @property
    def is_remote(self) -> bool:
        """If not, it can mount our folders, though perhaps by way of a virtual machine."""
        return not self.address.startswith("unix://")

    @property
    def is_local(self) -> bool:
        """Whether it shares our kernel and our files."""
        ours = os.uname()
        return not self.is_remote and (self.info.get("KernelVersion"), self.info.get("Name")) == (
            ours.release,
            ours.nodename,
        )

    def close(self) -> None:
        self.api.close()

    async def call[T](
        self, function: Callable[..., T], *args: Any, abandon: bool = False, **kwargs: Any
    ) -> T:
        """With `abandon`, a cancellation does not wait for it."""
        try:
            return await trio.to_thread.run_sync(
                partial(function, *args, **kwargs), limiter=self._threads, abandon_on_cancel=abandon
            )
        except APIError as error:
            raise EngineRefusal(
                f"the engine refused: {error.explanation or error}", error.status_code
            ) from None
        except (DockerException, OSError) as error:
            raise EngineError(
                f"the engine stopped answering ({type(error).__name__}): is it running?"
            ) from error

    async def find[T](self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """Like `call`, with None for what does not exist."""
        try:
            return await self.call(function, *args, **kwargs)
        except EngineRefusal as error:
            if error.status == 404:
                return None
            raise

    @asynccontextmanager
    async def container(
        self, role: str, config: dict[str, Any], name: str | None = None
    ) -> AsyncIterator[str]:
        """A created container's id. It is removed on the way out, or by the watchdog if we are killed."""
        host = {"LogConfig": {"Type": "none"}, **config.get("HostConfig", {})}
        with watchdog.watched(self.backend) as owner:
            labels = {**config.get("Labels", {}), ROLE_LABEL: role, **owner}
            config = {"Healthcheck": {"Test": ["NONE"]}, **config, "Labels": labels, "HostConfig": host}
            config = (
                podman.adapted(config, is_local=self.is_local, is_rootless=self.is_rootless)
                if self.is_podman
                else config
            )
            created = await self.call(self.api.create_container_from_config, config, name)
            try:
                yield created["Id"]
            finally:
                with trio.CancelScope(shield=True):
                    await self.remove(created["Id"])

    async def remove(self, container: str) -> None:
        with (
            suppress(EngineError),
            trio.move_on_after(_REMOVE_SECONDS),
        ):  # if the engine is gone, so is the container
            while True:
                try:
                    await self.find(self.api.remove_container, container, force=True, v=True)
                    return
                except EngineRefusal:  # it is just ending, or removing itself
                    await trio.sleep(0.02)

    async def ensure_volume(self, name: str, labels: Mapping[str, str]) -> None:
        try:
            await self.call(self.api.create_volume, name, labels=labels)
        except EngineRefusal:  # Podman, if another process has just made it
            if not await self.find(self.api.inspect_volume, name):
                raise

    @asynccontextmanager
    async def passing_volume(self, name: str) -> AsyncIterator[None]:
        """It is removed as a container is."""
        with watchdog.watched(self.backend) as owner:
            await self.ensure_volume(name, {ROLE_LABEL: "service", **owner})
            try:
                yield
            finally:
                with trio.CancelScope(shield=True), suppress(EngineError):
                    await self.call(self.api.remove_volume, name)

    async def attach(self, container: str) -> Attachment:
        path = f"/containers/{container}/attach?stream=1&stdin=1&stdout=1&stderr=1"
        return await open_attachment(self.api, path, None)

    async def execute(self, container: str, argv: list[str], env: dict[str, str], user: str) -> Attachment:
        created = await self.call(
            self.api.exec_create, container, argv, stdin=True, user=user, environment=env
        )
        return await self.start_exec(created["Id"])

    async def start_exec(self, exec_id: str) -> Attachment:
        return await open_attachment(self.api, f"/exec/{exec_id}/start", {"Tty": False})

    async def exit_code(self, exec_id: str) -> int:
        delay = 0.002
        while (state := await self.call(self.api.exec_inspect, exec_id))["Running"] or state[
            "ExitCode"
        ] is None:
            await trio.sleep(delay := min(delay * 2, 0.25))
        return int(state["ExitCode"])
