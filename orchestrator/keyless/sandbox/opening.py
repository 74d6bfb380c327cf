"""Brings a sandbox up, in the order that its promises need, and takes it down again."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

import trio

from keyless import runs
from keyless.agents.definitions import fill
from keyless.engines.engine import Engine
from keyless.errors import SetupError, UsageError
from keyless.images.progress import Progress
from keyless.images.selection import Images
from keyless.registries import Resolved
from keyless.sandbox import furnishing
from keyless.sandbox.backend import Backend
from keyless.sandbox.background import open_background
from keyless.sandbox.command import Capture, Command
from keyless.sandbox.furnishing import Furniture
from keyless.sandbox.live import LiveSandbox, refuse_real_values
from keyless.sandbox.plan import Plan
from keyless.sandbox.pod import Pod
from keyless.sandbox.reloading import reload_when_saved
from keyless.workspaces import acceptance
from keyless.workspaces.mounts import Mounts
from keyless_certs.trust import trust_files
from keyless_gateway.audit.writer import AuditLog
from keyless_gateway.errors import ungrouped
from keyless_gateway.secrets.vault import Vault
from keyless_gateway.session import Session, about_policy
from keyless_policies.options import WORKSPACE


@asynccontextmanager
async def open_sandbox(plan: Plan, progress: Progress) -> AsyncIterator[LiveSandbox]:
    settings = plan.settings
    for line in plan.announcements():
        progress.warn(line)
    mounts = Mounts(plan, progress.warn)
    policy = acceptance.admit(plan.policy, settings, mounts.writable, progress.warn)
    vault = Vault({name: text.encode() for name, text in plan.placeholders.items()})
    await vault.load(policy.secrets.values(), plan.secret_variables)
    refuse_real_values(vault, [*plan.command, *settings.setup, *settings.install], settings.env)
    for name in settings.env.keys() & vault.placeholders.keys():
        raise UsageError(
            f"{name} is both a secret and a plain variable: remove it from --env or `sandbox.env`"
        )
    await trio.to_thread.run_sync(mounts.search, policy, vault)
    with ungrouped():
        async with AsyncExitStack() as stack:
            backend = await _backend(stack, plan, vault, mounts, progress)
            refuse_real_values(vault, (), backend.env, "the image's")
            resolved = await backend.resolve(policy)
            run_id = runs.new_run_id()
            log = stack.enter_context(closing(_open_log(plan, run_id, backend.image)))
            name = run_id if plan.name is None else plan.name[:128]
            session = Session(
                name, resolved.policy, vault, log, phase=plan.phase, address_pool=settings.address_pool
            )
            acceptance.expose(settings, mounts.writable)
            machine = await backend.start(
                stack, run_id, session, _furniture(plan, session, mounts, backend, resolved)
            )
            sandbox = LiveSandbox(run_id, plan, session, machine, mounts, backend, resolved, progress)
            background = await stack.enter_async_context(open_background())
            background.start(
                reload_when_saved,
                lambda: sandbox.asked_policy,
                lambda saved: sandbox.set_policy(saved, None),
                mounts.writable,
                log,
                progress.warn,
            )
            await _prepare(sandbox, progress)
            try:
                yield sandbox
            finally:
                with trio.CancelScope(shield=True):
                    await _finish(sandbox, progress)


async def _backend(
    stack: AsyncExitStack, plan: Plan, vault: Vault, mounts: Mounts, progress: Progress
) -> Backend:
    if plan.settings.backend == "unsafe-local":
        from keyless.local.host import Host  # it needs mitmproxy at once, which takes time to import

        return Host(plan, mounts)
    engine = stack.enter_context(closing(await Engine.connect(plan.settings.backend, plan.settings.runtime)))
    return Pod(engine, plan, await Images.prepare(engine, plan, vault, progress), mounts)


def _furniture(
    plan: Plan, session: Session, mounts: Mounts, backend: Backend, resolved: Resolved
) -> Furniture:
    agent, known = plan.agent, {**plan.settings.env, **session.vault.variables(plan.policy)}
    agent_env = {name: fill(value, known) for name, value in agent.env.items()} if agent else {}
    # A folder that the user mounted keeps its own files.
    home_files = {
        path: fill(text, known).encode()
        for path, text in (agent.files.items() if agent else ())
        if not mounts.covers(f"{furnishing.HOME}/{path}")
    }
    usual = furnishing.NETWORK_VARIABLES if plan.as_image else furnishing.variables(backend.env)
    env = {**usual, **agent_env, **plan.settings.env}
    system_files = {**trust_files(session.authority.pem), **furnishing.policy_files(resolved)}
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


async def _finish(sandbox: LiveSandbox, progress: Progress) -> None:
    target, machine = sandbox.plan.settings.copy_out, sandbox.machine
    if machine.gone.is_set():
        if target:
            progress.warn(f"nothing was copied to {target}, as the sandbox is gone")
        return
    machine.why_gone = sandbox.why_stopping
    for note in await sandbox.copy_out(f"{WORKSPACE}/.", str(target)) if target else ():
        progress.warn(note)


def _open_log(plan: Plan, run_id: str, image: str | None) -> AuditLog:
    about = {
        "name": plan.name and plan.name[:128],
        "command": list(plan.command),
        "image": image,
        "partial": plan.settings.backend == "unsafe-local",
        **about_policy(plan.policy),
        "privileges": plan.privileges(),
        "mounts": [mount.model_dump(mode="json") for mount in plan.settings.mount],
    }
    return runs.open_log(plan.settings, run_id, plan.audit, about)
