"""Brings a sandbox up, in the order that its promises need, and takes it down again."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from keyless import backends
from keyless.backends.seam import Backend, Image, Launch, Storage
from keyless.host.background import open_background
from keyless.host.files import is_within
from keyless.host.progress import Progress
from keyless.host.registries import Resolved
from keyless.sandbox import furnishing, home
from keyless.sandbox.companions import Companions
from keyless.sandbox.egress import Egress
from keyless.sandbox.furnishing import ForClients
from keyless.sandbox.images import Images
from keyless.sandbox.live import LiveSandbox, workdir_of
from keyless.sandbox.resuming import conversations_kept
from keyless.spec.command import Capture, Command
from keyless.spec.errors import SetupError, UsageError, WorkspaceError
from keyless.spec.furniture import HOME, HOSTNAME, Furniture
from keyless.spec.plan import Plan
from keyless.spec.templates import fill
from keyless.workspaces import acceptance, private
from keyless.workspaces.masks import Masker
from keyless.workspaces.mounts import Mounts
from keyless.workspaces.private import refuse_real_values
from keyless.workspaces.search import Search
from keyless.workspaces.sharing import Sharing
from keyless.workspaces.workspace import Run, Workspace
from keyless_certs import trust
from keyless_gateway import SecretError, SessionHandle, is_own_port, ungrouped
from keyless_policies.host_ports import idle_rules, with_host_ports
from keyless_policies.model import Policy
from keyless_policies.options import WORKSPACE


@asynccontextmanager
async def open_sandbox(
    plan: Plan,
    progress: Progress,
    reachable: Callable[[LiveSandbox], AbstractAsyncContextManager[object]] = nullcontext,
) -> AsyncIterator[LiveSandbox]:
    """`reachable` is entered before anything runs in it, so that what that asks can be answered."""
    settings, is_local = plan.settings, plan.settings.backend == backends.LOCAL
    if plan.problem:
        raise SecretError(plan.problem)
    for line in plan.announcements():
        progress.warn(line)
    mounts = Mounts(plan, progress.warn)
    egress = await Egress.prepare(plan, mounts.writable, progress.warn)
    _check_options(plan, session := egress.session)
    for line in plan.notes:
        progress.tell(line)
    closed = [str(private.real(path)) for path in private.own_files(plan)]
    workspace = Workspace(plan.store, settings, progress, Run(closed=closed), has_volume=bool(plan.volume))
    sharing, search = Sharing(workspace), Search(session.redactor, settings, progress)
    masker, copy_out = (
        Masker(list(session.placeholders.values()), plan.salt.encode()),
        settings.copy_out and private.real(settings.copy_out),
    )
    workspace.repositories.forget_mounts()
    sources = private.source_files(session.policy)
    companions = await Companions.read(plan, session, masker, progress)
    plan = companions.as_main(plan)

    async def resolve(policy: Policy) -> Resolved:
        for path, name in private.source_files(policy).items():
            if path not in sources and any(is_within(path, mount.source) for mount in mounts.all):
                raise WorkspaceError(
                    f"{name} is read from {path}, which can be covered only from the next start"
                )
        for line in () if is_local else idle_rules(policy, settings.host_port):
            progress.warn(line)
        return await images.resolve(with_host_ports(policy, settings.host_port))

    with ungrouped():
        async with AsyncExitStack() as stack:
            backend = await stack.enter_async_context(backends.connect(settings))
            images = await Images.prepare(backend, plan, session.redactor, progress)
            refuse_real_values(session.redactor, (), images.image.env, "the image's")
            await companions.find_images(images)
            await stack.enter_async_context(
                egress.recording(resolve, _about(plan, images.image.name or None) | companions.about())
            )
            acceptance.expose(settings, mounts.writable)
            clients, trusted = (
                ForClients.of(egress.resolved, session.variables),
                trust.trust_files(session.authority_pem),
            )
            files = {**trusted, **clients.files, **(await images.programs_in(images.image)).files(trusted)}
            workspace.run.id = egress.run_id
            storage = Storage(
                await sharing.lay(mounts, search, masker, is_covered=not is_local),
                await _volumes(plan, mounts, backend),
            )
            sharing.announce(stack)
            furniture = _furniture(plan, session, mounts, images.image, files)
            launch = Launch(
                egress.run_id,
                plan,
                images.image,
                images.sidecar,
                furniture,
                companions.with_mains_volumes(storage),
            )
            launch = replace(launch, services=await companions.launches(launch, images, trusted))
            container = await backend.start(stack, launch, session)
            session.name_programs(container.owner_of)
            background = await stack.enter_async_context(open_background())
            sandbox = LiveSandbox(
                launch, egress, container, mounts, sharing, search, masker, clients, background
            )
            workspace.run.disk_budget = container.disk_budget
            if backend.shows_inodes:
                await sharing.verify(container.guest)
            await sandbox.refurnish()  # the policy may have been saved while it started
            await _fill(sandbox, copy_out, progress)
            await stack.enter_async_context(conversations_kept(sandbox, progress))
            await stack.enter_async_context(reachable(sandbox))
            sandbox.services = await companions.start(launch, container, background)
            sandbox.start_watching(background)
            if plan.volume and not plan.volume.is_new:
                await sandbox.catch_up()
            await _publish(sandbox, progress)
            await _set_up(sandbox, progress)
            try:
                yield sandbox
            finally:
                egress.on_change = None
                if not container.guest.gone.is_set():
                    container.guest.why_gone = sandbox.why_stopping


def _check_options(plan: Plan, session: SessionHandle) -> None:
    settings = plan.settings
    words = [*plan.command, *settings.setup, *settings.install, *settings.agent_arg, *settings.service]
    words += filter(None, [settings.model, settings.base_url, json.dumps(settings.services, default=str)])
    refuse_real_values(session.redactor, words, {**(plan.agent.env if plan.agent else {}), **settings.env})
    for name in settings.env.keys() & session.placeholders.keys():
        raise UsageError(
            f"{name} is both a secret and a plain variable: remove it from --env or `sandbox.env`"
        )
    for port in filter(is_own_port, settings.host_port):
        raise UsageError(f"port {port} is keyless's own viewer or gateway, which no sandbox may reach")


async def _volumes(plan: Plan, mounts: Mounts, backend: Backend) -> dict[str, str]:
    if not plan.volume:
        return {}
    volumes = dict.fromkeys(mounts.unmounted([WORKSPACE]), plan.volume.name)
    if plan.name is not None:
        volumes[HOME] = f"{plan.volume.name}-home"
        if not await backend.has_volume(volumes[HOME]):
            await backend.create_volume(volumes[HOME])
    return volumes


def _furniture(
    plan: Plan, session: SessionHandle, mounts: Mounts, image: Image, files: dict[str, bytes]
) -> Furniture:
    agent, own = plan.agent, {name: fill(text, session.variables) for name, text in plan.settings.env.items()}
    agent_env = (
        {name: fill(text, {**own, **session.variables}) for name, text in agent.env.items()} if agent else {}
    )
    usual = furnishing.NETWORK_VARIABLES if plan.as_image else furnishing.variables(image.env)
    env = {"HOSTNAME": HOSTNAME, **usual, **agent_env, **own}
    folders = [HOME] * bool(agent) if plan.as_image else mounts.unmounted([HOME, workdir_of(plan, image)])
    unmounted = {path: content for path, content in files.items() if not mounts.covers(path)}
    return Furniture(mounts.user, env, [each for each in folders if each != "/"], unmounted)


async def _fill(sandbox: LiveSandbox, copy_out: Path | None, progress: Progress) -> None:
    plan, repositories = sandbox.plan, sandbox.sharing.workspace.repositories
    if plan.agent or not plan.as_image:
        files = {**trust.HOME_FILES, **await home.agent_files(plan, sandbox.session, progress.warn)}
        # A folder that the user mounted keeps its own files.
        files = {
            name: content for name, content in files.items() if not sandbox.mounts.covers(f"{HOME}/{name}")
        }
        await home.furnish_home(sandbox.container.guest, files, progress.warn, lasts=plan.name is not None)
    if plan.settings.copy_in and (not plan.volume or plan.volume.is_new):
        await sandbox.copier.copy_in(f"{plan.settings.copy_in}/.", WORKSPACE, is_first=True)
    await repositories.start(sandbox.container, copy_out)


async def _publish(sandbox: LiveSandbox, progress: Progress) -> None:
    for each in sandbox.plan.settings.publish:
        chosen = await sandbox.publish(each.port, each.host_port)
        is_expected = chosen == (each.host_port or each.port)
        (progress.tell if is_expected else progress.warn)(f"port {each.port} is at http://localhost:{chosen}")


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
        "host_ports": plan.settings.host_port,
    }
