"""A sandbox that this process owns."""

import posixpath
import shlex
from collections.abc import AsyncIterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import trio

from keyless.agents.conversations import Conversations
from keyless.backends.seam import Image, Launch
from keyless.guest.client import Guest
from keyless.guest.container import Container
from keyless.guest.process import GuestProcess
from keyless.host.background import Background
from keyless.sandbox.egress import Egress
from keyless.sandbox.furnishing import ForClients
from keyless.sandbox.ports import Ports
from keyless.services.running import Running
from keyless.spec.command import CHUNK_BYTES, STOPPED_CODE, USUAL_PATH, Command, Exit, Process, Sink
from keyless.spec.errors import UsageError
from keyless.spec.furniture import ROOT, UID
from keyless.spec.plan import Plan
from keyless.spec.templates import fill
from keyless.workspaces.copies import Copier
from keyless.workspaces.masks import Masker
from keyless.workspaces.mounts import Mounts
from keyless.workspaces.private import refuse_real_values
from keyless.workspaces.search import Search
from keyless.workspaces.sharing import Sharing
from keyless_gateway import AuditError, Row, read_rows, ungrouped
from keyless_policies.additions import Addition
from keyless_policies.model import Policy

_LAST_WORDS_SECONDS = 2
_RECORDED_CHARACTERS = 8000


def workdir_of(plan: Plan, image: Image) -> str:
    return posixpath.join("/", plan.workdir or image.workdir or ("/" if image.name else "/app"))


class LiveSandbox:
    def __init__(
        self,
        launch: Launch,
        egress: Egress,
        container: Container,
        mounts: Mounts,
        sharing: Sharing,
        search: Search,
        masker: Masker,
        clients: ForClients,
        background: Background,
    ) -> None:
        self.run_id, self.plan, self.image = launch.run_id, launch.plan, launch.image
        self.workdir = workdir_of(self.plan, self.image)
        self.session = egress.session
        self.container = container
        self.mounts = mounts
        self.why_stopping = "the sandbox has been stopped"
        self.was_stopped = False  # on someone's word
        self.services: Mapping[str, Running] = {}
        settings, agent = self.plan.settings, self.plan.agent
        self.ports = Ports(
            container.guest, self.session, background, settings.host_port, self.touch, not self.image.name
        )
        self.conversations = (
            Conversations(agent, settings, container.guest, self.run_id)
            if agent and agent.conversations
            else None
        )
        self._egress = egress
        self._clients = clients
        self._waiting = trio.CancelScope()
        self._env = {"PATH": USUAL_PATH, **self.image.env, **launch.furniture.env}
        self.sharing = sharing
        self.copier = Copier(sharing.workspace, search, masker, container)
        self._search = search
        self._watching = trio.CancelScope()
        self._busy = 0
        self._commands = count(1)
        self._touched = trio.current_time()
        egress.on_change = self.refurnish

    @property
    def asked_policy(self) -> Policy:
        return self._egress.asked_policy

    def process(self, command: Command) -> Process:
        settings, user = self.plan.settings, self.mounts.user
        if not command.argv or any("\0" in word for word in (*command.argv, *command.env.values())):
            raise UsageError("a command needs a program, and its words cannot hold a NUL character")
        refuse_real_values(self.session.redactor, [*command.argv, command.cwd or ""], command.env)
        command = replace(
            command, env={name: fill(text, self.session.variables) for name, text in command.env.items()}
        )
        number = self._record(command)
        if command.service:
            running, command = (
                self.service(command.service),
                replace(command, timeout=command.timeout or settings.timeout),
            )
            return _Watched(
                GuestProcess(running.container, running.command(command)), self, number, command.keeps_awake
            )
        env = self._env | {name: text for name, text in self._clients.env.items() if name not in settings.env}
        if command.user not in (None, str(user), str(user.uid), "sandbox"):
            # The sandbox's user can write to its home, so no one else may load programs or settings from it.
            env |= {"HOME": "", "PATH": self.image.env.get("PATH", USUAL_PATH)}
        env = {name: self.container.guest.locate(text) for name, text in env.items()}
        command = replace(
            command,
            timeout=command.timeout or settings.timeout,
            user=self._other(command.user),
            cwd=self._whole(command.cwd or self.workdir),
            env={**env, **self.container.env, **self.session.variables, **command.env},
        )
        agent = self.plan.agent
        is_agent = bool(agent and command.argv[0] in (agent.interactive[0], agent.prompt[0]))
        return _Watched(GuestProcess(self.container, command), self, number, command.keeps_awake, is_agent)

    async def agent_command(self, prompt: str | None, choices: Mapping[str, Any]) -> tuple[list[str], str]:
        """With what to tell the user. `choices` are settings, in place of its own. With no agent, it is empty."""
        settings, note = self.plan.settings.model_copy(update=choices), ""
        if not (agent := self.plan.agent):
            return [], note
        for option, is_known in (("model", agent.model), ("resume", agent.resume)):
            if getattr(settings, option) and not is_known:
                raise UsageError(
                    f"the definition of {agent.name} has no `{option}`: pass its own flag with --agent-arg"
                )
        last = "" if settings.resume else None
        if settings.resume and self.conversations:
            await self.conversations.restore()
            if (last := await self.conversations.last()) is None:
                note = f"{agent.name} has no conversation to resume for {self.conversations.project}, so it starts one"
        return agent.command(prompt, settings.model, settings.agent_arg, last), note

    async def publish(self, port: int, host_port: int | None) -> int:
        return self.ports.publish(port, host_port)

    async def asks(self) -> list[dict[str, Any]]:
        return [{**each, "run": self.run_id, "sandbox": self.plan.name} for each in self.session.asks()]

    async def answer(self, ask: str, allows: bool, always: bool, by: str) -> bool:
        return self.session.answer(ask, allows=allows, always=always, by=by)

    async def allow(self, additions: Sequence[Addition]) -> None:
        await self._egress.allow(additions)

    def stop(self, why: str) -> None:
        """Its owner then takes it down in the usual order."""
        self.why_stopping, self.was_stopped = why, True
        self._waiting.cancel()

    async def guest_of(self, user: str | None) -> Guest:
        return await self.container.guest_of(self._other(user))

    async def read_file(self, path: str, user: str | None, limit: int, service: str | None = None) -> bytes:
        with self.busy():
            guest, path = await self._place_of(path, user, service)
            return await guest.read(path, limit)

    async def write_file(
        self, path: str, content: bytes, user: str | None, service: str | None = None
    ) -> None:
        redact = self.session.redactor.content
        with self.busy():
            is_small = len(content) <= CHUNK_BYTES
            content = redact(content) if is_small else await trio.to_thread.run_sync(redact, content)
            guest, path = await self._place_of(path, user, service)
            await guest.write(path, content)

    async def list_dir(self, path: str, user: str | None) -> list[str]:
        with self.busy():
            return await (await self.guest_of(user)).names(self._whole(path))

    async def copy_in(self, source: str, destination: str) -> None:
        with self.busy():
            await self.copier.copy_in(source, self._whole(destination))

    async def copy_out(self, source: str, destination: str) -> list[str]:
        with self.busy():
            return await self.copier.copy_out(self._whole(source), destination)

    def start_watching(self, background: Background) -> None:
        async def keep_in_step() -> None:
            with self._watching:
                await self.sharing.keep_in_step(self.container, self._search)

        background.start(keep_in_step)
        background.start(self.sharing.watch_covers, self.container)

    async def stop_watching(self) -> None:
        async with self.sharing.turn:
            self._watching.cancel()

    async def catch_up(self, saves_changes: bool = False) -> None:
        """Does now what would be done within seconds."""
        await self.sharing.step(self.container, self._search, is_thorough=saves_changes)
        if saves_changes:
            await self.sharing.collect_changes(self.container)
            self.sharing.workspace.save_changes()

    async def set_policy(self, policy: Policy, phase: str | None) -> None:
        self.container.guest.check_alive()
        await self._egress.set_policy(policy, phase)

    async def refurnish(self) -> None:
        """Brings the files that follow from the policy up to date."""
        before, self._clients = self._clients, ForClients.of(self._egress.resolved, self.session.variables)
        for path, content in {**dict.fromkeys(before.files, b""), **self._clients.files}.items():
            if content != before.files.get(path) and (
                self.image.name or self.container.guest.locate(path) != path
            ):
                await (await self.guest_of("0")).write(path, content)

    async def egress(self) -> list[Row]:
        return await trio.to_thread.run_sync(lambda: list(read_rows(self.session.log.path)))

    async def until_over(self) -> None:
        """Until it is idle, lost or told to stop."""
        with self._waiting:
            await self._until_idle_or_lost()

    async def _until_idle_or_lost(self) -> None:
        session, patience = self.session, self.plan.settings.idle_timeout or float("inf")
        self.touch()  # the time that it took to start was not idle
        while True:
            since = trio.current_time() if self._busy else max(self._touched, session.last_active)
            if trio.current_time() >= since + patience:
                self.why_stopping = f"the sandbox was stopped after {patience:g} idle seconds"
                return None
            with trio.move_on_at(since + patience):
                return await self.container.gone.wait()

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

    def _record(self, command: Command) -> int:
        """Without its variables or input."""
        words = self.session.redactor.text(shlex.join(command.argv))
        words = words if len(words) <= _RECORDED_CHARACTERS else f"{words[:_RECORDED_CHARACTERS]}..."
        details = {
            name: getattr(command, name) for name in ("user", "cwd", "service") if getattr(command, name)
        }
        number = next(self._commands)
        with suppress(AuditError):  # the summary tells of it, and nothing can leave meanwhile
            self.session.note(
                "exec",
                number=number,
                command=words,
                **{name: self.session.redactor.text(text) for name, text in details.items()},
            )
        return number

    @property
    def usual_user(self) -> str | None:
        """As its image or its own service names it."""
        return next((each.user for each in self.services.values() if each.service.is_main), None)

    def service(self, name: str) -> Running:
        if not (running := self.services.get(name)):
            raise UsageError(
                f"there is no service {name}. The sandbox has: {', '.join(self.services) or 'none'}"
            )
        return running

    async def _place_of(self, path: str, user: str | None, service: str | None) -> tuple[Guest, str]:
        if not service:
            return await self.guest_of(user), self._whole(path)
        running = self.service(service)
        return await running.container.guest_of(user), posixpath.join(
            running.command(Command(())).cwd or "/", path
        )

    def _other(self, user: str | None) -> str | None:
        """None for the sandbox's own user, by any name."""
        own = self.mounts.user
        names = (str(own), str(own.uid), {ROOT.uid: "root", UID: "sandbox"}.get(own.uid))
        return None if user in names else user

    def _whole(self, path: str) -> str:
        if "\0" in path:
            raise UsageError("a path cannot hold a NUL character")
        return posixpath.join(self.workdir, path)


class _Watched:
    """A process that tells its sandbox of its activity."""

    def __init__(
        self, process: Process, sandbox: LiveSandbox, number: int, keeps_awake: bool, is_agent: bool = False
    ) -> None:
        self.signal, self.resize = process.signal, process.resize
        self._process = process
        self._sandbox = sandbox
        self._number = number
        self._keeps_awake = keeps_awake
        self._is_agent = is_agent

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        ending: Exit | None = None

        def watched(sink: Sink) -> Sink:
            async def write(data: bytes) -> None:
                with self._sandbox.busy():
                    await sink(data)

            return write

        async def end_with_its_budget() -> None:
            """An agent would go on trying, or sit at its prompt."""
            nonlocal ending
            why = await self._sandbox.session.until_a_budget_refuses()
            ending = Exit(STOPPED_CODE, "budget", why=why)
            nursery.cancel_scope.relative_deadline = _LAST_WORDS_SECONDS

        self._sandbox.touch()
        with self._sandbox.busy() if self._keeps_awake else nullcontext(), ungrouped():
            async with trio.open_nursery() as nursery:
                if self._is_agent:
                    nursery.start_soon(end_with_its_budget)
                own = await self._process.run(stdin, watched(stdout), watched(stderr))
                ending = replace(ending, code=own.code) if ending and own.code else own
                nursery.cancel_scope.cancel()
        assert ending
        with suppress(AuditError):
            self._sandbox.session.note("exit", number=self._number, code=ending.code, outcome=ending.outcome)
        return ending
