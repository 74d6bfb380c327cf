"""A sandbox that this process owns."""

import posixpath
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import trio

from keyless.engines import archives
from keyless.errors import UsageError
from keyless.images.progress import Progress
from keyless.registries import Resolved
from keyless.sandbox import furnishing
from keyless.sandbox.backend import Backend, Machine
from keyless.sandbox.command import Command, Exit, Process, Sink
from keyless.sandbox.egress import Egress
from keyless.sandbox.files import Files
from keyless.sandbox.plan import Plan
from keyless.workspaces.copies import Copier
from keyless.workspaces.mounts import Mounts
from keyless.workspaces.private import refuse_real_values
from keyless_gateway import Row, read_rows
from keyless_policies.model import Policy
from keyless_policies.options import WORKSPACE


class LiveSandbox:
    def __init__(
        self,
        plan: Plan,
        egress: Egress,
        machine: Machine,
        mounts: Mounts,
        backend: Backend,
        progress: Progress,
    ) -> None:
        self.run_id = egress.run_id
        self.plan = plan
        self.session = egress.session
        self.machine = machine
        self.mounts = mounts
        self.backend = backend
        self._egress = egress
        self._system_path = backend.env.get("PATH", furnishing.USUAL_PATH)
        self.files = Files(self.process, self._system_path)
        self.why_stopping = "the sandbox has been stopped"
        self._progress = progress
        self._copier = Copier(plan, self.session.redactor, machine, self.files, mounts.user)
        self._busy = 0
        self._touched = trio.current_time()
        egress.on_change = self.refurnish

    @property
    def asked_policy(self) -> Policy:
        return self._egress.asked_policy

    def process(self, command: Command) -> Process:
        own_user, for_registries = str(self.mounts.user), self._egress.resolved.env
        if not command.argv or any("\0" in word for word in (*command.argv, *command.env.values())):
            raise UsageError("a command needs a program, and its words cannot hold a NUL character")
        refuse_real_values(self.session.redactor, [*command.argv, command.cwd or ""], command.env)
        env = {name: text for name, text in for_registries.items() if name not in self.plan.settings.env}
        env |= self.session.variables
        if command.user not in (None, own_user, own_user.split(":")[0], "sandbox"):
            # The sandbox's user can write to its home, so no one else may load programs or settings from it.
            env |= {"HOME": "", "PATH": self._system_path}
        cwd = posixpath.join(WORKSPACE, command.cwd or "")
        command = replace(
            command,
            timeout=command.timeout or self.plan.settings.timeout,
            user=command.user or str(self.mounts.user.uid),  # with a group named, engines give it no other
            cwd=cwd,
            env={**env, **command.env},
        )
        return _Watched(self.machine.process(command), self, command.keeps_awake)

    async def read_file(self, path: str, user: str | None, limit: int) -> bytes:
        return await self.files.read(path, user, limit)

    async def write_file(self, path: str, content: bytes, user: str | None) -> None:
        await self.files.write(
            path, await trio.to_thread.run_sync(self.session.redactor.content, content), user
        )

    async def list_dir(self, path: str, user: str | None) -> list[str]:
        return await self.files.list(path, user)

    async def copy_in(self, source: str, destination: str) -> None:
        with self.busy():
            for note in await self._copier.copy_in(source, posixpath.join(WORKSPACE, destination)):
                self._progress.warn(note)

    async def copy_out(self, source: str, destination: str) -> list[str]:
        with self.busy():
            return await self._copier.copy_out(posixpath.join(WORKSPACE, source), destination)

    async def set_policy(self, policy: Policy, phase: str | None) -> None:
        self.machine.check_alive()
        await self._egress.set_policy(policy, phase)

    async def refurnish(self, before: Resolved) -> None:
        """Brings the files that follow from the policy up to date."""
        if (files := furnishing.policy_files(self._egress.resolved)) != furnishing.policy_files(before):
            await self.machine.put_archive("/", [archives.pack(files)])

    async def egress(self) -> list[Row]:
        return await trio.to_thread.run_sync(lambda: list(read_rows(self.session.log.path)))

    async def until_idle_or_lost(self) -> None:
        session, patience = self.session, self.plan.settings.idle_timeout or float("inf")
        self.touch()  # the time that it took to start was not idle
        while True:
            since = trio.current_time() if self._busy else max(self._touched, session.last_active)
            if trio.current_time() >= since + patience:
                self.why_stopping = f"the sandbox was stopped after {patience:g} idle seconds"
                return None
            with trio.move_on_at(since + patience):
                return await self.machine.gone.wait()

    def touch(self) -> None:
        self._touched = trio.current_time()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self.touch()


class _Watched:
    """A process that tells its sandbox of its activity."""

    def __init__(self, process: Process, sandbox: LiveSandbox, keeps_awake: bool) -> None:
        self.signal, self.resize = process.signal, process.resize
        self._process = process
        self._sandbox = sandbox
        self._keeps_awake = keeps_awake

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        def watched(sink: Sink) -> Sink:
            async def write(data: bytes) -> None:
                with self._sandbox.busy():
                    await sink(data)

            return write

        self._sandbox.touch()
        with self._sandbox.busy() if self._keeps_awake else nullcontext():
            return await self._process.run(stdin, watched(stdout), watched(stderr))
