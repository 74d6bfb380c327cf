"""The host, standing in for a sandbox."""

import os
import signal
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import trio

from keyless import registries
from keyless.errors import SandboxLost, WorkspaceError
from keyless.local.archives import in_thread, read_archive
from keyless.local.places import Places
from keyless.local.process import LocalProcess, signal_group
from keyless.sandbox.command import Command, Process
from keyless.sandbox.furnishing import HOME, Furniture
from keyless.sandbox.plan import Plan
from keyless.wires.explicit import open_proxy
from keyless.workspaces.mounts import Mounts
from keyless_gateway import SessionHandle
from keyless_policies.model import Policy
from keyless_policies.options import WORKSPACE


@dataclass(frozen=True)
class Host:
    plan: Plan
    mounts: Mounts
    image = None

    @property
    def config(self) -> Mapping[str, str]:
        return {}

    @property
    def env(self) -> Mapping[str, str]:
        return {"PATH": os.environ.get("PATH", os.defpath)}

    async def resolve(self, policy: Policy) -> registries.Resolved:
        return await registries.resolve(policy, registries.ask_the_host)

    async def start(
        self, stack: AsyncExitStack, run_id: str, session: SessionHandle, furniture: Furniture
    ) -> "LocalMachine":
        shared = {WORKSPACE: Path(self.plan.volume.name)} if self.plan.volume else {}
        shared |= {mount.target: mount.source for mount in self.mounts.all}
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="keyless-", ignore_cleanup_errors=True))
        )
        variables, settings_folder = await stack.enter_async_context(open_proxy(session))
        await (places := Places(folder, shared, settings_folder)).try_view()
        if not places.has_view and (shared.keys() - {WORKSPACE} or self.plan.recipe):
            raise WorkspaceError(
                "this system lets unsafe-local make no mount namespace, so it has no folder but /workspace"
            )
        machine = LocalMachine(places, {"HOME": HOME, **self.env, **furniture.env, **variables})
        stack.callback(machine.stop)
        own = {
            path: content
            for path, content in furniture.system_files.items()
            if path.startswith("/etc/keyless/")
        }
        await machine.put_archive("/", [replace(furniture, system_files=own).archive({})])
        return machine


class LocalMachine:
    def __init__(self, places: Places, env: Mapping[str, str]) -> None:
        self.why_gone = "the sandbox has been stopped"
        self.disk_budget = 0
        self.gone = trio.Event()
        self._places = places
        self._env = {name: places.for_command(value) for name, value in env.items()}
        self._groups: set[int] = set()

    def check_alive(self) -> None:
        if self.gone.is_set():
            raise SandboxLost(self.why_gone)

    def process(self, command: Command) -> Process:
        self.check_alive()
        self._groups = {group for group in self._groups if signal_group(group, 0)}
        env = {
            **self._env,
            **{
                name: self._places.for_command(value) if name == "NPM_CONFIG_GLOBALCONFIG" else value
                for name, value in command.env.items()
                if value or name != "HOME"
            },
        }
        command = replace(command, env=env, cwd=self._places.for_command(command.cwd or WORKSPACE))
        return LocalProcess(
            command, self._places.launcher, lambda group: self._groups.add(group), self.check_alive
        )

    async def put_archive(self, folder: str, chunks: Iterable[bytes]) -> None:
        def unpack() -> None:
            with tempfile.TemporaryFile() as file:
                file.writelines(chunks)
                file.seek(0)
                with tarfile.open(fileobj=file) as archive:
                    for entry in archive:
                        path = self._places.on_host(
                            os.path.normpath(f"{folder}/{entry.name}").replace("//", "/")
                        )
                        path.parent.mkdir(parents=True, exist_ok=True)
                        archive.extract(entry.replace(name=path.name), path.parent, filter="fully_trusted")

        await in_thread(unpack)

    async def get_archive(self, path: str, consume: Callable[[Iterator[bytes]], None]) -> None:
        await read_archive(self._places.on_host(path), consume)

    async def end_processes(self) -> None:
        self._kill_all()

    def stop(self) -> None:
        self.gone.set()
        self._kill_all()

    def _kill_all(self) -> None:
        while self._groups:
            signal_group(self._groups.pop(), signal.SIGKILL)
