"""The engine's API, as calls that trio can wait for."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

import docker
import trio
from docker.errors import APIError, DockerException

from keyless.engines import watchdog
from keyless.engines.attach import Attachment, open_attachment, socket_path
from keyless.errors import EngineError

ROLE_LABEL = "keyless.role"
_CALL_SECONDS = 600
_THREADS = 64


class EngineRefusal(EngineError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Engine:
    def __init__(self, api: docker.APIClient, info: Mapping[str, Any]) -> None:
        self.api: Any = api
        self.info = info
        self._threads = trio.CapacityLimiter(_THREADS)

    @classmethod
    async def connect(cls) -> Self:
        """The engine that DOCKER_HOST or the current Docker context names."""

        def connect() -> tuple[docker.APIClient, dict[str, Any]]:
            api = docker.from_env(timeout=_CALL_SECONDS, max_pool_size=_THREADS).api
            api.trust_env = False  # a company proxy is not the way to the engine
            _share_one_pool(api)
            return api, api.info()

        try:
            return cls(*await trio.to_thread.run_sync(connect, abandon_on_cancel=True))
        except (DockerException, OSError) as error:
            if "Permission denied" in str(error):
                fix = "add yourself to the docker group (`sudo usermod -aG docker $USER`) and log in again"
                raise EngineError(f"you may not use the Docker engine's socket: {fix}") from None
            raise EngineError(
                "no container engine answers: start Docker, or point DOCKER_HOST or your Docker context at it"
            ) from error

    def close(self) -> None:
        self.api.close()

    async def call[T](self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        try:
            return await trio.to_thread.run_sync(partial(function, *args, **kwargs), limiter=self._threads)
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
        with watchdog.watched() as owner:
            labels = {**config.get("Labels", {}), ROLE_LABEL: role, **owner}
            config = {"Healthcheck": {"Test": ["NONE"]}, **config, "Labels": labels, "HostConfig": host}
            created = await self.call(self.api.create_container_from_config, config, name)
            try:
                yield created["Id"]
            finally:
                with trio.CancelScope(shield=True):
                    await self.remove(created["Id"])

    async def remove(self, container: str) -> None:
        with suppress(EngineError):  # if the engine is gone, so is the container
            try:
                await self.find(self.api.remove_container, container, force=True, v=True)
            except EngineRefusal:  # it is already removing itself
                await self.find(self.api.wait, container, condition="removed", timeout=30)

    async def attach(self, container: str, *, stdin: bool = True) -> Attachment:
        path = f"/containers/{container}/attach?stream=1&stdin={stdin:d}&stdout=1&stderr=1"
        return await open_attachment(self.api, path, None, tty=False)

    async def start_exec(self, exec_id: str, *, tty: bool = False) -> Attachment:
        return await open_attachment(self.api, f"/exec/{exec_id}/start", {"Tty": tty}, tty=tty)

    async def exit_code(self, exec_id: str) -> int:
        delay = 0.002
        while (state := await self.call(self.api.exec_inspect, exec_id))["Running"] or state[
            "ExitCode"
        ] is None:
            await trio.sleep(delay := min(delay * 2, 0.25))
        return int(state["ExitCode"])

    @property
    def is_local(self) -> bool:
        return socket_path(self.api) is not None


def _share_one_pool(api: Any) -> None:
    """The SDK keeps a pool for each URL, so every container and exec would leave connections open."""
    if adapter := getattr(api, "_custom_adapter", None):
        pool_for = adapter.get_connection
        adapter.get_connection = lambda url, proxies=None: pool_for(api.base_url)
