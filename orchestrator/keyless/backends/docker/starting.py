"""Starts a sandbox's containers on its sidecar's network, and puts the gateway on that one's wire."""

import time
from collections.abc import Awaitable, Mapping
from contextlib import AsyncExitStack, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import trio

from keyless.backends import accounts, names
from keyless.backends.docker import archives, confinement, disk, helpers, sidecar
from keyless.backends.docker.attach import Attachment
from keyless.backends.docker.building import open_workbench
from keyless.backends.docker.engine import Engine
from keyless.backends.docker.handover import open_handover
from keyless.backends.facts import remembered
from keyless.backends.relay import RelayWire
from keyless.backends.seam import Launch, Storage
from keyless.guest import runtime
from keyless.guest.container import Container
from keyless.host.background import Background, open_background
from keyless.spec.errors import EngineError, WorkspaceError
from keyless.spec.furniture import HOME, HOSTNAME, ROOT
from keyless_gateway import SessionHandle, Wire, load_protocols

_START_SECONDS = 60


async def start(engine: Engine, stack: AsyncExitStack, launch: Launch, session: SessionHandle) -> Container:
    api, settings, name = engine.api, launch.plan.settings, f"keyless-{launch.run_id}"
    confinement.check_runtime(settings.runtime, engine.info)
    budget, namespace = disk.budget(settings, engine), _user_namespace(engine, launch)
    await _settle_owners(engine, stack, launch)
    passing = {each for one in (launch, *launch.services.values()) for each in one.storage.passing.values()}
    for each in passing:
        await stack.enter_async_context(engine.passing_volume(f"{name}-{each}"))
    furnished = await _furnished_beforehand(engine, stack, launch)
    with open_handover() if _hands_over(engine, settings.wire) else nullcontext() as handover:
        config = sidecar.sidecar_config(
            launch.sidecar, str(handover.folder) if handover else None, namespace, settings.host_port
        )
        network = await stack.enter_async_context(engine.container("sidecar", config, f"{name}-net"))
        streams = stack.enter_context(closing(await engine.attach(network)))
        async with trio.open_nursery() as starting:
            starting.start_soon(engine.call, api.start, network)
            config = await _config(engine, launch, network, budget, namespace)
            config["Image"] = furnished or launch.image.id
            # Its context outlives the nursery, and opens no scope of trio's.
            sandbox = await stack.enter_async_context(engine.container("sandbox", config, name))
            load_protocols()
            if not furnished:
                await _furnish(engine, launch, sandbox)
            await _check_applied(engine, sandbox, config, network)
        stack.callback(streams.close)  # so that the two containers end side by side
        try:
            stream = stack.enter_context(closing(await engine.attach(sandbox)))
        except EngineError as error:  # Podman refuses if the sidecar has ended, and that one says why
            raise await sidecar.last_words(streams) or error from None
        sockets = stack.enter_context(ExitStack())
        background = await stack.enter_async_context(open_background())
        # Only the guest runs before the sidecar has checked its namespace and the wire is up.
        failure = await _failure_of(engine.call(api.start, sandbox))
        container = _container(engine, sandbox, stream, background, budget)
        wire: Wire = (
            sockets.enter_context(closing(await handover.receive(streams)))
            if handover
            else await _relay(streams, container, background)
        )
        if failure:
            raise failure
    background.start(session.serve, wire)
    await _take_charge(engine, launch, sandbox, config, container, background)

    async def start_service(own_name: str, service: Launch) -> None:
        config = await _config(engine, service, network, budget, namespace)
        created = await services.enter_async_context(
            engine.container("service", config, f"{name}-s-{own_name}")
        )
        await _furnish(engine, service, created)
        await _check_applied(engine, created, config, network)
        stream = services.enter_context(closing(await engine.attach(created)))
        await engine.call(api.start, created)
        container.services[own_name] = own = _container(engine, created, stream, beside, budget)
        await _take_charge(engine, service, created, config, own, beside)

    services = await stack.enter_async_context(AsyncExitStack())
    beside = await stack.enter_async_context(open_background())
    async with trio.open_nursery() as starting:
        for pair in launch.services.items():
            starting.start_soon(start_service, *pair)
    return container


def _container(
    engine: Engine, created: str, stream: Attachment, background: Background, budget: int
) -> Container:
    return Container(
        stream,
        background,
        remove=partial(engine.remove, created),
        enter_as=partial(engine.execute, created, runtime.guest_argv(budget), {"HOME": ""}),
        disk_budget=budget,
    )


async def _check_applied(engine: Engine, created: str, config: Mapping[str, Any], network: str) -> None:
    applied = await engine.call(engine.api.inspect_container, created)
    confinement.check_applied(config["HostConfig"], applied["HostConfig"], network)


async def _take_charge(
    engine: Engine,
    launch: Launch,
    created: str,
    config: Mapping[str, Any],
    container: Container,
    background: Background,
) -> None:
    if problem := await container.guest.why_not_ready():
        raise EngineError(f"the sandbox did not start: {problem}")
    await confinement.check_inside(container.guest, config["HostConfig"], engine.info)
    if engine.is_podman:
        await sidecar.write_name_files(container, config["User"] == "0")
    if container.disk_budget:
        writable = [mount.source for mount in launch.storage.mounts if not mount.read_only]
        background.start(disk.enforce, engine, created, launch.sidecar, container, writable)


async def _config(
    engine: Engine, launch: Launch, network: str, budget: int, namespace: str
) -> dict[str, Any]:
    plan, running = launch.plan, engine.info.get("DefaultRuntime", "")
    if engine.is_podman and (wanted := plan.settings.runtime) and Path(wanted).name != Path(running).name:
        raise EngineError(f"this Podman service runs {running}: start it with --runtime {wanted}")
    # With no HOME, the engine gives the guest its user's. The image's loader settings are only for commands.
    env = {**launch.furniture.env, "HOME": "", "LD_PRELOAD": "", "LD_AUDIT": ""}
    host = confinement.host_config(plan.settings, network, engine.info, budget, lets_sudo=plan.as_image)
    # SELinux would deny it the user's files, and relabelling them would change them for good.
    host["SecurityOpt"] += ["label=disable"] * bool(launch.storage.mounts)
    passing = {target: f"keyless-{launch.run_id}-{name}" for target, name in launch.storage.passing.items()}
    storage = replace(launch.storage, volumes={**launch.storage.volumes, **passing})
    return {
        "Image": launch.image.id,
        "Entrypoint": runtime.guest_argv(budget),
        "Cmd": [],
        "User": launch.user or str(launch.furniture.user.uid),  # with a group named, engines give it no other
        "WorkingDir": "/",
        "Env": [f"{name}={value}" for name, value in env.items()],
        "StopSignal": "9",
        **helpers.ATTACHED,
        **({"Hostname": HOSTNAME} if engine.is_podman else {}),
        "HostConfig": {
            **host,
            "Mounts": [await helpers.guest_mount(engine, launch.sidecar), *helpers.mounts_of(storage)],
            "UsernsMode": namespace and f"container:{network}",
        },
    }


async def _furnish(engine: Engine, launch: Launch, sandbox: str) -> None:
    furniture, read = launch.furniture, partial(archives.read_small_file, engine, sandbox)
    tables = [
        await remembered(launch.plan.settings, launch.image.id, path, partial(read, path))
        for path in accounts.TABLES
    ]
    files = {**furniture.system_files, **accounts.with_user(furniture.user, *tables)}
    archive = archives.pack(files, dict.fromkeys(furniture.folders), (furniture.user.uid, furniture.user.gid))
    await engine.call(engine.api.put_archive, sandbox, "/", archive)


async def _furnished_beforehand(engine: Engine, stack: AsyncExitStack, launch: Launch) -> str | None:
    """An image for this run alone. Newer Dockers put nothing in a container with a file mounted in a read-only folder."""

    async def remove() -> None:
        with trio.CancelScope(shield=True), suppress(EngineError):
            await engine.call(engine.api.remove_image, reference)

    mounts, reference = launch.storage.mounts, names.reference("furnished", launch.run_id)
    read_only = tuple(f"{each.target}/" for each in mounts if each.read_only)
    if engine.is_podman or not any(
        each.target.startswith(read_only) and each.source.is_file() for each in mounts
    ):
        return None
    stack.push_async_callback(remove)
    async with open_workbench(engine, replace(launch.image, user="0", workdir="/"), "", 0, {}) as bench:
        await _furnish(engine, launch, bench.container)
        return await bench.commit(reference)


def _user_namespace(engine: Engine, launch: Launch) -> str:
    """In a rootless engine, the user's files are root's unless the user's id is kept."""
    mounts = launch.storage.mounts
    if mounts and engine.is_remote:
        raise WorkspaceError("a remote engine cannot mount this machine's folders: use --copy and --copy-out")
    if mounts and engine.remaps_users:
        raise WorkspaceError(
            "this engine has userns-remap, so no user of a container can write your files: use --copy and --copy-out"
        )
    if not (mounts and engine.is_rootless) or launch.furniture.user == ROOT:
        return ""
    if not engine.is_podman:
        raise WorkspaceError("under rootless Docker only root can use your files: pass --root, or use --copy")
    return "keep-id"


async def _settle_owners(engine: Engine, stack: AsyncExitStack, launch: Launch) -> None:
    """What one user writes would be closed to the sandbox's next user, and what root does to the folder's owner."""

    async def give_back(mount: Mapping[str, object], owner: str, since: float) -> None:
        with trio.CancelScope(shield=True), suppress(EngineError):
            await helpers.give_to(engine, launch.sidecar, mount, owner, since)

    user, volume = launch.furniture.user, launch.plan.volume
    if volume and HOME in launch.storage.volumes and volume.last_image not in ("", launch.image.id):
        await helpers.renew_home(engine, launch.image.id, launch.storage.volumes[HOME])
    if volume and volume.last_uid is not None and user.uid != volume.last_uid:
        for mount in helpers.mounts_of(Storage(volumes=launch.storage.volumes)):
            await helpers.give_to(engine, launch.sidecar, mount, str(user), earlier=volume.last_uid)
    for each in launch.storage.mounts if user == ROOT and not engine.is_rootless else ():
        if (
            not each.read_only
            and (each.source.is_dir() or each in launch.plan.settings.mount)
            and (status := each.source.stat()).st_uid
        ):
            owner = f"{status.st_uid}:{status.st_gid}"
            stack.push_async_callback(
                give_back, helpers.mounts_of(Storage([each]))[0], owner, time.time() - 1
            )


def _hands_over(engine: Engine, wire: str) -> bool:
    if wire == "handover" and not engine.is_local:
        raise EngineError("--wire handover needs an engine on this Linux machine: leave the flag out")
    return wire == "handover" or (wire != "relay" and engine.is_local and not engine.remaps_users)


async def _failure_of(work: Awaitable[object]) -> EngineError | None:
    """It is raised later, as a sidecar that has failed has more to say."""
    try:
        await work
    except EngineError as error:
        return error
    return None


async def _relay(streams: Attachment, container: Container, background: Background) -> RelayWire:
    async def run() -> None:
        await wire.multiplexer.run(streams)
        starting.cancel()
        await container.stop(
            "the sandbox was stopped, because its network's container or its engine has ended"
        )

    wire = RelayWire()
    with trio.move_on_after(_START_SECONDS) as starting:
        background.start(run)
        await wire.ready.wait()
        return wire
    raise sidecar.failure(streams)
