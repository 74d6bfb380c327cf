"""Brings a sandbox up, in the order that its promises need, and takes it down again."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

import trio

from keyless.agents.definitions import fill
from keyless.engines.engine import Engine
from keyless.errors import SetupError, UsageError
from keyless.images.progress import Progress
from keyless.images.selection import Images
from keyless.registries import Resolved
from keyless.sandbox import furnishing
from keyless.sandbox.backend import Backend
from keyless.sandbox.command import Capture, Command
from keyless.sandbox.egress import Egress
from keyless.sandbox.furnishing import Furniture
from keyless.sandbox.live import LiveSandbox
from keyless.sandbox.plan import Plan
from keyless.sandbox.pod import Pod
from keyless.workspaces import acceptance
from keyless.workspaces.mounts import Mounts
from keyless.workspaces.private import refuse_real_values
from keyless_certs.trust import trust_files
from keyless_gateway import Redactor, SessionHandle, ungrouped
from keyless_policies.model import Policy
from keyless_policies.options import WORKSPACE


@asynccontextmanager
async def open_sandbox(plan: Plan, progress: Progress) -> AsyncIterator[LiveSandbox]:
    settings = plan.settings
    for line in plan.announcements():
        progress.warn(line)
    mounts = Mounts(plan, progress.warn)
    egress = await Egress.prepare(plan, mounts.writable, progress.warn)
    session = egress.session
    refuse_real_values(session.redactor, [*plan.command, *settings.setup, *settings.install], settings.env)
    for name in settings.env.keys() & session.placeholders.keys():
        raise UsageError(
            f"{name} is both a secret and a plain variable: remove it from --env or `sandbox.env`"
        )
    await trio.to_thread.run_sync(mounts.search, session.policy, session.redactor)

    async def resolve(policy: Policy) -> Resolved:
        mounts.refuse_sources(policy)
        return await backend.resolve(policy)

    with ungrouped():
        async with AsyncExitStack() as stack:
            backend = await _backend(stack, plan, session.redactor, mounts, progress)
            refuse_real_values(session.redactor, (), backend.env, "the image's")
            await stack.enter_async_context(egress.recording(resolve, _about(plan, backend.image)))
            acceptance.expose(settings, mounts.writable)
            furniture = _furniture(plan, session, mounts, backend, furnished := egress.resolved)
            machine = await backend.start(stack, egress.run_id, session, furniture)
            sandbox = LiveSandbox(plan, egress, machine, mounts, backend, progress)
            await sandbox.refurnish(furnished)  # the policy may have been saved while it started
            await _prepare(sandbox, progress)
            try:
                yield sandbox
            finally:
                egress.on_change = None
                if not machine.gone.is_set():
                    machine.why_gone = sandbox.why_stopping


async def _backend(
    stack: AsyncExitStack, plan: Plan, redactor: Redactor, mounts: Mounts, progress: Progress
) -> Backend:
    if plan.settings.backend == "unsafe-local":
        from keyless.local.host import Host  # it needs mitmproxy at once, which takes time to import

        return Host(plan, mounts)
    engine = stack.enter_context(closing(await Engine.connect(plan.settings.backend, plan.settings.runtime)))
    return Pod(engine, plan, await Images.prepare(engine, plan, redactor, progress), mounts)


def _furniture(
    plan: Plan, session: SessionHandle, mounts: Mounts, backend: Backend, resolved: Resolved
) -> Furniture:
    agent, known = plan.agent, {**plan.settings.env, **session.variables}
    agent_env = {name: fill(value, known) for name, value in agent.env.items()} if agent else {}
    # A folder that the user mounted keeps its own files.
    home_files = {
        path: fill(text, known).encode()
        for path, text in (agent.files.items() if agent else ())
        if not mounts.covers(f"{furnishing.HOME}/{path}")
    }
    usual = furnishing.NETWORK_VARIABLES if plan.as_image else furnishing.variables(backend.env)
    env = {**usual, **agent_env, **plan.settings.env}
    system_files = {**trust_files(session.authority_pem), **furnishing.policy_files(resolved)}
    return Furniture(
        mounts.user,
        env,
        [furnishing.HOME] * bool(agent) if plan.as_image else mounts.own_folders(),
        system_files,
        home_files,
    )


async def _prepare(sandbox: LiveSandbox, progress: Progress) -> None:
    plan = sandbox.plan
    await sandbox.mounts.guards.verify(sandbox.files)
    if plan.settings.copy_in and (not plan.volume or plan.volume.is_new):
        await sandbox.copy_in(f"{plan.settings.copy_in}/.", WORKSPACE)
    for script in plan.settings.setup:
        with progress.task(f"setting up: {script}"):
            output = Capture(2000, keep_end=True)
            ending = await sandbox.process(Command(["/bin/sh", "-ec", script])).run(None, output, output)
            if ending.code:
                how = "ran out of memory" if ending.outcome == "oom" else f"exited with {ending.code}"
                hint = f"Any refusals are in `keyless log {sandbox.run_id} --denied`"
                raise SetupError(f"the set-up command `{script}` {how}:\n{output.text}\n{hint}")


def _about(plan: Plan, image: str | None) -> dict[str, object]:
    return {
        "name": plan.name and plan.name[:128],
        "command": list(plan.command),
        "image": image,
        "partial": plan.settings.backend == "unsafe-local",
        "privileges": plan.privileges(),
        "mounts": [mount.model_dump(mode="json") for mount in plan.settings.mount],
    }
