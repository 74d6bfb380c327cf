"""Starts a sandbox's two containers, and puts the gateway on the wire between them."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

from keyless.engines.attach import Attachment
from keyless.engines.engine import Engine
from keyless.errors import EngineError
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
from keyless_gateway.server import Wire, serve
from keyless_gateway.session import Session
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
        self, stack: AsyncExitStack, run_id: str, session: Session, furniture: furnishing.Furniture
    ) -> Container:
        engine, api, settings = self.engine, self.engine.api, self.plan.settings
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
            sandbox = await stack.enter_async_context(
                engine.container("sandbox", config, f"keyless-{run_id}")
            )
            keeper = stack.enter_context(closing(Keeper()))
            container = Container(engine, sandbox, keeper, self.images.helper, budget)
            sockets = await stack.enter_async_context(AsyncExitStack())
            background = await stack.enter_async_context(open_background())
            async with trio.open_nursery() as preparing:
                preparing.start_soon(furnishing.furnish, engine, sandbox, furniture)
                await engine.call(api.start, network)
                wire: Wire = (
                    sockets.enter_context(closing(await handover.receive(streams)))
                    if handover
                    else await _relay(streams, container, background)
                )

        applied = await engine.call(api.inspect_container, sandbox)
        confinement.check_applied(config["HostConfig"], applied["HostConfig"], network)
        if (
            engine.is_podman
            and settings.runtime
            and Path(settings.runtime).name != Path(engine.info["DefaultRuntime"]).name
        ):
            raise EngineError(
                f"this Podman service runs {engine.info['DefaultRuntime']}: start it with --runtime {settings.runtime}"
            )
        background.start(serve, wire, session)
        keeper.attach(await engine.attach(sandbox))  # not earlier, as Podman then sets the container up
        background.start(keeper.listen)
        await engine.call(api.start, sandbox)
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
