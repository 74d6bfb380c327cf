"""Brings a sandbox up, in the order that its promises need, and takes it down again."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from keyless import backends
from keyless.agents.definitions import fill
from keyless.backends.seam import Image, Launch, Storage
from keyless.host.background import open_background
from keyless.host.files import is_within
from keyless.host.progress import Progress
from keyless.host.registries import Resolved
from keyless.sandbox import furnishing
from keyless.sandbox.egress import Egress
from keyless.sandbox.images import Images
from keyless.sandbox.live import LiveSandbox, workdir_of
from keyless.spec.command import Capture, Command
from keyless.spec.errors import SetupError, UsageError, WorkspaceError
from keyless.spec.furniture import HOME, HOSTNAME, Furniture
from keyless.spec.plan import Plan
from keyless.workspaces import acceptance, private
from keyless.workspaces.masks import Masker
from keyless.workspaces.mounts import Mounts
from keyless.workspaces.private import refuse_real_values
from keyless.workspaces.search import Search
from keyless.workspaces.sharing import Sharing
from keyless.workspaces.workspace import Run, Workspace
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
    closed = [str(private.real(path)) for path in private.own_files(plan)]
    workspace = Workspace(plan.store, settings, progress, Run(closed=closed), has_volume=bool(plan.volume))
    sharing, search = Sharing(workspace), Search(session.redactor, settings, progress)
    masker, copy_out = (
        Masker(list(session.placeholders.values())),
        settings.copy_out and private.real(settings.copy_out),
    )
    workspace.repositories.forget_mounts()
    sources = private.source_files(session.policy)

    async def resolve(policy: Policy) -> Resolved:
        for path, name in private.source_files(policy).items():
            if path not in sources and any(is_within(path, mount.source) for mount in mounts.all):
                raise WorkspaceError(
                    f"{name} is read from {path}, which can be covered only from the next start"
                )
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
            volumes = {WORKSPACE: plan.volume.name} if plan.volume and mounts.unmounted([WORKSPACE]) else {}
            workspace.run.id, is_local = egress.run_id, settings.backend == backends.LOCAL
            storage = Storage(await sharing.lay(mounts, search, masker, is_covered=not is_local), volumes)
            sharing.announce(stack)
            launch = Launch(egress.run_id, plan, images.image, images.sidecar, furniture, storage)
            container = await backend.start(stack, launch, session)
            sandbox = LiveSandbox(launch, egress, container, mounts, sharing, search, masker)
            workspace.run.disk_budget = container.disk_budget
            if backend.shows_inodes:
                await sharing.verify(container.guest)
            await sandbox.refurnish(furnished)  # the policy may have been saved while it started
            await _fill(sandbox, copy_out)
            sandbox.start_watching(await stack.enter_async_context(open_background()))
            if plan.volume and not plan.volume.is_new:
                await sandbox.catch_up()
            await _set_up(sandbox, progress)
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


async def _fill(sandbox: LiveSandbox, copy_out: Path | None) -> None:
    plan, repositories = sandbox.plan, sandbox.sharing.workspace.repositories
    if plan.settings.copy_in and (not plan.volume or plan.volume.is_new):
        await sandbox.copier.copy_in(f"{plan.settings.copy_in}/.", WORKSPACE, is_first=True)
    await repositories.start(sandbox.container, copy_out)


async def _set_up(sandbox: LiveSandbox, progress: Progress) -> None:
    for script in sandbox.plan.settings.setup:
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
