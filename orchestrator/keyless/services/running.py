"""Starts services in order, waits until each is ready, and keeps their output."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import trio

from keyless.backends.seam import Launch
from keyless.guest.container import Container
from keyless.guest.process import GuestProcess
from keyless.host.background import Background
from keyless.host.progress import Progress
from keyless.services.files import ProjectFiles
from keyless.spec.command import USUAL_PATH, Capture, Command, Sink
from keyless.spec.errors import ExecError, SandboxLost, SetupError, UsageError
from keyless.spec.service import IDLE, Service
from keyless_gateway import Broken, ungrouped

_POLL_SECONDS = 0.1
_RESTART_SECONDS = 1
_SET_UP_SECONDS = 10
_IDLING = re.compile(r"((/bin/)?(ba)?sh -c )?(sleep infinity|tail -f /dev/null)")
# The command is not its own output, as an error may quote it.
_SAY_SET_UP, _IS_SET_UP = "echo keyless-is-'set'-up", b"keyless-is-set-up"
_OUTPUT_BYTES = 8 * 1024**2


def check_ports(
    services: Sequence[Service], launches: Mapping[str, Launch], host_ports: Collection[int]
) -> None:
    takers = dict.fromkeys(host_ports, "--host-port")
    for service in services:
        for port in sorted(_ports_of(service, launches.get(service.name), services)):
            if (other := takers.setdefault(port, service.name)) != service.name:
                raise UsageError(
                    f"{other} and {service.name} are both on port {port}, and share the sandbox's network. "
                    "Have one of them listen on another, and name that under its `expose`"
                )


def _ports_of(service: Service, launch: Launch | None, services: Sequence[Service]) -> Collection[int]:
    """A job that others wait for to end, or a command of one's own, may not be the image's server."""
    if _is_a_job(service, services):
        return ()
    return service.ports or (
        launch.image.ports if launch and _runs_the_images_server(service, launch) else ()
    )


def _runs_the_images_server(service: Service, launch: Launch) -> bool:
    words = service.command
    return service.entrypoint is None and (
        not words or words[0].startswith("-") or list(words[:1]) == list(launch.image.cmd[:1])
    )


def _is_a_job(service: Service, services: Sequence[Service]) -> bool:
    return any(each.needs.get(service.name) == "service_completed_successfully" for each in services)


@dataclass
class Running:
    service: Service
    launch: Launch
    container: Container
    log: Path
    user: str | None = None  # in place of its container's
    code: int | None = None  # once it has ended for good
    is_ready: trio.Event = field(default_factory=trio.Event)
    last_words: Capture = field(default_factory=lambda: Capture(2000, keep_end=True))

    def command(self, command: Command) -> Command:
        """With its variables and folder."""
        image, service = self.launch.image, self.service
        env = {"PATH": USUAL_PATH, **image.env, **self.launch.furniture.env, **service.env, **command.env}
        return replace(
            command,
            user=command.user or self.user,
            env=env,
            cwd=str(Path("/", service.workdir or image.workdir, command.cwd or "")),
        )

    async def start(self, files: ProjectFiles, background: Background, warn: Callable[[str], None]) -> None:
        service, image = self.service, self.launch.image
        for target, source in service.copies.items():
            await files.copy(source, await self.container.guest_of("0"), target)
        entrypoint = image.entrypoint if service.entrypoint is None else service.entrypoint
        words = (
            (image.cmd if service.entrypoint is None else ()) if service.command is None else service.command
        )
        if service.is_main and (not words or _IDLING.fullmatch(" ".join(words))):
            if not entrypoint:
                return await self.last_words(_IS_SET_UP)
            words = (*IDLE[:-1], f"{_SAY_SET_UP}; {IDLE[-1]}") if words else ()
        if not (argv := [*entrypoint, *words]):
            raise UsageError(f"the service {service.name} has nothing to run: give it a `command`")
        background.start(self._keep_running, argv, warn)

    async def until_ready(self, services: Sequence[Service]) -> None:
        service, image = self.service, self.launch.image
        check = service.check if service.check.argv is not None else image.check or service.check
        ports, is_job, said = (
            _ports_of(service, self.launch, services),
            _is_a_job(service, services),
            Capture(500),
        )
        if service.is_main and not check.argv:
            return await self._until_set_up()
        deadline = math.inf if is_job else trio.current_time() + check.patience
        while self.code is None:
            if not is_job and await (
                self._passes(check.argv, check.timeout, said) if check.argv else self._listens(ports)
            ):
                return None
            if trio.current_time() > deadline and (check.argv or ports):
                how = f"its health check fails: {said.text or 'it says nothing'}"
                how = how if check.argv else f"nothing listens on its port {min(ports)}"
                raise self._failure(f"was not ready after {check.patience:g} s, as {how}")
            await trio.sleep(_POLL_SECONDS)
        if self.code or not (is_job or not (check.argv or ports)):
            raise self._failure(f"exited with {self.code}")

    async def _until_set_up(self) -> None:
        """An entry point may never come to its command, as when it is a server."""
        is_idle = _IDLING.fullmatch(" ".join(self.service.command or ()))
        with trio.move_on_after(_SET_UP_SECONDS if is_idle else 2 * _POLL_SECONDS):
            while self.code is None and _IS_SET_UP not in self.last_words.data:
                await trio.sleep(_POLL_SECONDS / 10)
        if self.code:
            raise self._failure(f"exited with {self.code}")

    async def _passes(self, argv: Sequence[str], timeout: float, said: Capture) -> bool:
        said.data.clear()
        return await self._run(Command(argv, timeout=timeout), said) == 0

    async def _listens(self, ports: Collection[int]) -> bool:
        """With no port and no check, it need only outlast its first moment."""
        for port in sorted(ports)[:20]:
            with suppress(Broken, SandboxLost):
                (await self.container.guest.connect(port)).close()
                return True
        if not ports:
            await trio.sleep(2 * _POLL_SECONDS)
        return not ports and self.code is None

    async def _keep_running(self, argv: Sequence[str], warn: Callable[[str], None]) -> None:
        kind, _, most = self.service.restart.partition(":")
        tries = float(most or "inf")
        while True:
            code = await self._run(Command(argv), self._keep)
            again = kind in ("always", "unless-stopped") or (kind == "on-failure" and code and tries)
            # One that fails as it starts would hold the start up for nothing.
            if (
                not again
                or self.container.guest.gone.is_set()
                or not (self.is_ready.is_set() or kind == "on-failure")
            ):
                break
            tries -= 1
            await trio.sleep(_RESTART_SECONDS)
        self.code = code
        if self.is_ready.is_set() and not self.service.is_main:
            why = self.container.guest.why_gone if self.container.guest.gone.is_set() else f"see {self.log}"
            warn(f"the service {self.service.name} has exited with {code}: {why}")

    async def _run(self, command: Command, output: Sink) -> int:
        try:
            return (await GuestProcess(self.container, self.command(command)).run(None, output, output)).code
        except (ExecError, SandboxLost) as error:
            await output(str(error).encode())
            return 125

    async def _keep(self, data: bytes) -> None:
        await self.last_words(data)
        with suppress(OSError), self.log.open("ab") as file:
            if file.tell() > _OUTPUT_BYTES:
                file.truncate(0)
            file.write(data)

    def _failure(self, what: str) -> SetupError:
        return SetupError(f"the service {self.service.name} {what}. Its last output:\n{self.last_words.text}")


async def start_all(
    running: Mapping[str, Running], files: ProjectFiles, background: Background, progress: Progress
) -> None:
    services = [each.service for each in running.values()]

    async def start(one: Running) -> None:
        for name in one.service.needs:
            await running[name].is_ready.wait()
        await one.start(files, background, progress.warn)
        await one.until_ready(services)
        one.is_ready.set()

    others = [name for name, one in running.items() if not one.service.is_main]
    with progress.activity(f"starting {', '.join(others)}") if others else nullcontext(), ungrouped():
        async with trio.open_nursery() as nursery:
            for one in running.values():
                nursery.start_soon(start, one)
