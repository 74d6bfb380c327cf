"""Brings a sandbox up, in the order that its promises need, and takes it down again."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from keyless import backends
from keyless.agents.definitions import fill
from keyless.backends.seam import Image, Launch
from keyless.host.progress import Progress
from keyless.host.registries import Resolved
from keyless.sandbox import furnishing
from keyless.sandbox.egress import Egress
from keyless.sandbox.images import Images
from keyless.sandbox.live import LiveSandbox, workdir_of
from keyless.spec.command import Capture, Command
from keyless.spec.errors import SetupError, UsageError
from keyless.spec.furniture import HOME, HOSTNAME, Furniture
from keyless.spec.plan import Plan
from keyless.workspaces import acceptance
from keyless.workspaces.mounts import Mounts
from keyless.workspaces.private import refuse_real_values
from keyless_certs.trust import trust_files
from keyless_gateway import SessionHandle, ungrouped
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
        return await images.resolve(policy)

    with ungrouped():
        async with AsyncExitStack() as stack:
            backend = await stack.enter_async_context(backends.connect(settings))
            images = await Images.prepare(backend, plan, session.redactor, progress)
            refuse_real_values(session.redactor, (), images.image.env, "the image's")
            await stack.enter_async_context(
                egress.recording(resolve, _about(plan, images.image.name or None))
            )
            acceptance.expose(settings, mounts.writable)
            furniture = _furniture(plan, session, mounts, images.image, furnished := egress.resolved)
            launch = Launch(egress.run_id, plan, images.image, images.sidecar, furniture, mounts.storage())
            container = await backend.start(stack, launch, session)
            sandbox = LiveSandbox(launch, egress, container, mounts, progress)
            if backend.shows_inodes:
                await mounts.guards.verify(container.guest)
            await sandbox.refurnish(furnished)  # the policy may have been saved while it started
            await _prepare(sandbox, progress)
            try:
                yield sandbox
            finally:
                egress.on_change = None
                if not container.guest.gone.is_set():
                    container.guest.why_gone = sandbox.why_stopping


def _furniture(
    plan: Plan, session: SessionHandle, mounts: Mounts, image: Image, resolved: Resolved
) -> Furniture:
    agent, known = plan.agent, {**plan.settings.env, **session.variables}
    agent_env = {name: fill(value, known) for name, value in agent.env.items()} if agent else {}
    # A folder that the user mounted keeps its own files.
    home_files = {
        path: fill(text, known).encode()
        for path, text in (agent.files.items() if agent else ())
        if not mounts.covers(f"{HOME}/{path}")
    }
    usual = furnishing.NETWORK_VARIABLES if plan.as_image else furnishing.variables(image.env)
    env = {"HOSTNAME": HOSTNAME, **usual, **agent_env, **plan.settings.env}
    system_files = {**trust_files(session.authority_pem), **furnishing.policy_files(resolved)}
    folders = [HOME] * bool(agent) if plan.as_image else mounts.unmounted([HOME, workdir_of(plan, image)])
    return Furniture(mounts.user, env, [each for each in folders if each != "/"], system_files, home_files)


async def _prepare(sandbox: LiveSandbox, progress: Progress) -> None:
    plan = sandbox.plan
    if plan.settings.copy_in and (not plan.volume or plan.volume.is_new):
        await sandbox.copy_in(f"{plan.settings.copy_in}/.", WORKSPACE)
    for script in plan.settings.setup:
        with progress.activity(f"setting up: {script}"):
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
        "partial": plan.settings.backend == backends.LOCAL,
        "privileges": plan.privileges(),
        "mounts": [mount.model_dump(mode="json") for mount in plan.settings.mount],
    }
