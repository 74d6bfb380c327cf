"""Brings a sandbox up, in the order that its promises need, and takes it down again."""

import os
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from importlib.metadata import version

import trio

from keyless import runs
from keyless.engines.engine import Engine
from keyless.errors import EngineError, UsageError
from keyless.images.builder import Builder
from keyless.images.progress import Progress
from keyless.sandbox import confinement, furnishing
from keyless.sandbox.container import Container
from keyless.sandbox.keeper import Keeper
from keyless.sandbox.plan import Plan
from keyless.sandbox.process import Command, Process
from keyless.wires.handover import open_handover
from keyless.wires.sidecar import sidecar_config
from keyless_gateway.audit.writer import AuditLog
from keyless_gateway.errors import ungrouped
from keyless_gateway.secrets.vault import Vault
from keyless_gateway.server import serve
from keyless_gateway.session import Session

_START_SECONDS = 60


@dataclass(frozen=True)
class LiveSandbox:
    run_id: str
    session: Session
    container: Container
    user: furnishing.User

    def process(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        _refuse_real_values(self.session.vault, argv, env or {})
        command = Command(argv, str(self.user), furnishing.WORKSPACE, env or {}, timeout, terminal)
        return Process(self.container, command)


@asynccontextmanager
async def open_sandbox(plan: Plan, progress: Progress) -> AsyncIterator[LiveSandbox]:
    settings = plan.configuration.settings
    vault = await Vault.open(
        plan.policy.secrets.values(), os.environ if plan.environ is None else plan.environ
    )
    _refuse_real_values(vault, plan.command, settings.env)
    for name in settings.env.keys() & plan.policy.secrets.keys():
        raise UsageError(
            f"{name} is both a secret and a plain variable: remove it from --env or `sandbox.env`"
        )
    with ungrouped():
        async with AsyncExitStack() as stack:
            engine = stack.enter_context(closing(await Engine.connect()))
            if sys.platform != "linux" or not engine.is_local:
                raise EngineError("keyless needs a Docker engine that runs on this Linux machine")
            builder = Builder(engine, settings, progress)
            image, sidecar_image = await builder.sandbox_image(), await builder.sidecar_image()
            run_id = runs.new_run_id()
            log = stack.enter_context(closing(_open_log(plan, run_id, image)))
            session = Session(run_id, plan.policy, vault, log, address_pool=settings.address_pool)
            user = furnishing.ROOT if settings.root else furnishing.User()
            container = await _start(stack, engine, plan, session, user, image, sidecar_image)
            yield LiveSandbox(run_id, session, container, user)


async def _start(
    stack: AsyncExitStack,
    engine: Engine,
    plan: Plan,
    session: Session,
    user: furnishing.User,
    image: str,
    sidecar_image: str,
) -> Container:
    api, settings = engine.api, plan.configuration.settings
    about_image = await engine.call(api.inspect_image, image)
    image_env = dict(entry.partition("=")[::2] for entry in (about_image["Config"] or {}).get("Env") or ())
    _refuse_real_values(session.vault, (), image_env, "the image's")
    placeholders = {name: text.decode() for name, text in session.vault.placeholders.items()}
    env = {**furnishing.variables(image_env), **settings.env, **placeholders}

    with open_handover() as handover:
        config = sidecar_config(sidecar_image, str(handover.folder))
        sidecar = await stack.enter_async_context(
            engine.container("sidecar", config, f"keyless-{session.name}-net")
        )
        sidecar_streams = stack.enter_context(closing(await engine.attach(sidecar)))
        config = confinement.sandbox_config(settings, about_image["Id"], sidecar, engine.info)
        config["Env"] = [f"{name}={value}" for name, value in env.items()]
        sandbox = await stack.enter_async_context(
            engine.container("sandbox", config, f"keyless-{session.name}")
        )
        async with trio.open_nursery() as preparing:
            preparing.start_soon(
                furnishing.furnish, engine, sandbox, user, plan.policy, session.authority.pem
            )
            await engine.call(api.start, sidecar)
            wire = stack.enter_context(closing(await handover.receive(sidecar_streams)))

    confinement.check_applied(
        config["HostConfig"], (await engine.call(api.inspect_container, sandbox))["HostConfig"]
    )
    keeper = Keeper(stack.enter_context(closing(await engine.attach(sandbox))))
    nursery = await stack.enter_async_context(trio.open_nursery())
    stack.callback(nursery.cancel_scope.cancel)
    nursery.start_soon(serve, wire, session)
    nursery.start_soon(keeper.listen)
    await engine.call(api.start, sandbox)
    if await keeper.oom_kills(patience=_START_SECONDS) is None:
        words = keeper.last_words.decode(errors="replace").strip()
        raise EngineError(
            f"the image {image} did not start. It needs a /bin/sh that runs on this machine. {words}"
        )
    return Container(engine, sandbox, keeper, sidecar_image)


def _open_log(plan: Plan, run_id: str, image: str) -> AuditLog:
    policy = plan.policy
    about = {
        "run": run_id,
        "keyless": version("keyless"),
        "command": list(plan.command),
        "image": image,
        "policy": policy.path and str(policy.path.absolute()),
        "mode": policy.mode,
        "secrets": list(policy.secrets),
        "privileges": plan.privileges(),
    }
    usual = runs.log_path(plan.configuration.settings, run_id)
    log = AuditLog(plan.audit or usual, about)
    if plan.audit:
        with suppress(OSError):  # it only lets `keyless log` find the run by its id
            usual.symlink_to(plan.audit.absolute())
    return log


def _refuse_real_values(
    vault: Vault, argv: Iterable[str], env: Mapping[str, str], whose: str = "the"
) -> None:
    places = [("the command", word) for word in argv]
    places += [(f"{whose} variable {name}", value) for name, value in env.items()]
    for place, text in places:
        for name in vault.found_in(text.encode(errors="surrogateescape")):
            raise UsageError(
                f"{place} holds the real value of {name}, which must not enter the sandbox. "
                f"Use the sandbox's own ${name}, in single quotes so that your shell leaves it alone"
            )
