"""Starts a sandbox's two containers, and puts the gateway on the wire between them."""

from collections.abc import Awaitable, Mapping
from contextlib import AsyncExitStack, ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import trio

from keyless.engines import archives
from keyless.engines.attach import Attachment
from keyless.engines.engine import Engine
from keyless.errors import EngineError
from keyless.images.facts import remembered
from keyless.images.selection import Images
from keyless.registries import Resolved
from keyless.sandbox import confinement, disk, furnishing
from keyless.sandbox.background import Background, open_background
from keyless.sandbox.container import Container
from keyless.sandbox.keeper import Keeper
from keyless.sandbox.plan import Plan
from keyless.wires import sidecar
from keyless.wires.handover import open_handover
from keyless.wires.relay import RelayWire
from keyless.workspaces.mounts import Mounts
from keyless_gateway import SessionHandle, Wire, load_protocols
from keyless_policies.model import Policy

_START_SECONDS = 60


@dataclass(frozen=True)
class Pod:
    engine: Engine
    plan: Plan
    images: Images
    mounts: Mounts

    @property
    def image(self) -> str:
        return self.images.name

    @property
    def config(self) -> Mapping[str, str]:
        return self.images.about["Config"] or {}

    @property
    def env(self) -> Mapping[str, str]:
        return self.images.env

    async def resolve(self, policy: Policy) -> Resolved:
        return await self.images.resolve(policy)

    async def start(
        self, stack: AsyncExitStack, run_id: str, session: SessionHandle, furniture: furnishing.Furniture
    ) -> Container:
        engine, api, settings = self.engine, self.engine.api, self.plan.settings
        confinement.check_runtime(settings.runtime, engine.info)
        budget, namespace = disk.budget(settings, engine), self.mounts.user_namespace(engine)
        await self.mounts.settle_owners(stack, self.images.helper)
        with open_handover() if self._hands_over() else nullcontext() as handover:
            config = sidecar.sidecar_config(
                self.images.helper.image, str(handover.folder) if handover else None, namespace
            )
            network = await stack.enter_async_context(
                engine.container("sidecar", config, f"keyless-{run_id}-net")
            )
            streams = stack.enter_context(closing(await engine.attach(network)))
            config = self._config(network, furniture, budget, namespace)
            async with trio.open_nursery() as starting:
                starting.start_soon(engine.call, api.start, network)
                # Its context outlives the nursery, and opens no scope of trio's.
                sandbox = await stack.enter_async_context(
                    engine.container("sandbox", config, f"keyless-{run_id}")
                )
                load_protocols()
                await self._furnish(sandbox, furniture)
                self._check_created(config, await engine.call(api.inspect_container, sandbox), network)
            stack.callback(streams.close)  # so that the two containers end side by side
            try:
                keeper = Keeper(stack.enter_context(closing(await engine.attach(sandbox))))
            except EngineError as error:  # Podman refuses if the sidecar has ended, and that one says why
                raise await sidecar.last_words(streams) or error from None
            container = Container(engine, sandbox, keeper, self.images.helper, budget)
            sockets = stack.enter_context(ExitStack())
            background = await stack.enter_async_context(open_background())
            background.start(keeper.listen)
            # Only the keeper runs before the sidecar has checked its namespace and the wire is up.
            failure = await _failure_of(engine.call(api.start, sandbox))
            wire: Wire = (
                sockets.enter_context(closing(await handover.receive(streams)))
                if handover
                else await _relay(streams, container, background)
            )
            if failure:
                raise failure

        background.start(session.serve, wire)
        keeper.pid = await keeper.ask("n=$$") or 0
        if not keeper.pid:
            words = keeper.last_words.decode(errors="replace").strip()
            raise EngineError(
                f"the image did not start. It needs a /bin/sh that runs on this machine. {words}"
            )
        await confinement.check_inside(keeper, config["HostConfig"], engine.info)
        if engine.is_podman and not await keeper.ask(sidecar.OWN_NAME_FILES):
            raise EngineError("the sandbox's /etc/hosts and /etc/resolv.conf could not be written")
        if budget:
            background.start(disk.enforce, container, self.mounts.writable)
        return container

    async def _furnish(self, sandbox: str, furniture: furnishing.Furniture) -> None:
        engine, image = self.engine, self.images.about["Id"]
        tables = [
            await remembered(
                self.plan.settings, image, path, partial(archives.read_small_file, engine, sandbox, path)
            )
            for path in ("/etc/passwd", "/etc/group")
        ]
        await engine.call(
            engine.api.put_archive,
            sandbox,
            "/",
            furniture.archive(furnishing.accounts(furniture.user, *tables)),
        )

    def _check_created(self, config: Mapping[str, Any], created: Mapping[str, Any], network: str) -> None:
        confinement.check_applied(config["HostConfig"], created["HostConfig"], network)
        wanted, running = self.plan.settings.runtime, self.engine.info.get("DefaultRuntime", "")
        if self.engine.is_podman and wanted and Path(wanted).name != Path(running).name:
            raise EngineError(f"this Podman service runs {running}: start it with --runtime {wanted}")

    def _hands_over(self) -> bool:
        wire = self.plan.settings.wire
        if wire == "handover" and not self.engine.is_local:
            raise EngineError("--wire handover needs an engine on this Linux machine: leave the flag out")
        return wire != "relay" and self.engine.is_local

    def _config(
        self, network: str, furniture: furnishing.Furniture, budget: int, namespace: str
    ) -> dict[str, Any]:
        config = confinement.sandbox_config(
            self.plan.settings, self.images.about["Id"], network, self.engine.info, budget
        )
        config["Env"] = [f"{name}={value}" for name, value in furniture.env.items()]
        config["HostConfig"] |= {
            "Mounts": self.mounts.for_engine(),
            "UsernsMode": namespace and f"container:{network}",
        }
        if self.plan.as_image:
            config["HostConfig"]["SecurityOpt"].remove("no-new-privileges")
        return config | ({"Hostname": sidecar.HOSTNAME} if self.engine.is_podman else {})


async def _failure_of(work: Awaitable[object]) -> EngineError | None:
    """It is raised later, as a sidecar that has failed has more to say."""
    try:
        await work
    except EngineError as error:
        return error
    return None


async def _relay(streams: Attachment, container: Container, background: Background) -> RelayWire:
    async def run() -> None:
        await wire.run()
        if wire.ready.is_set() and not container.gone.is_set():
            await container.stop(
                "the sandbox was stopped, because its network's container or its engine has ended"
            )
        starting.cancel()

    wire = RelayWire(streams)
    with trio.move_on_after(_START_SECONDS) as starting:
        background.start(run)
        await wire.ready.wait()
        return wire
    raise sidecar.failure(wire.complaints)
