"""Starts a sandbox's two containers, and puts the gateway on the wire between them."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass

import trio

from keyless.engines.engine import Engine
from keyless.errors import EngineError
from keyless.sandbox import confinement, disk, furnishing
from keyless.sandbox.background import open_background
from keyless.sandbox.container import Container
from keyless.sandbox.helper import Helper
from keyless.sandbox.keeper import Keeper
from keyless.sandbox.plan import Plan
from keyless.wires.handover import open_handover
from keyless.wires.sidecar import sidecar_config
from keyless.workspaces.mounts import Mounts
from keyless_gateway.server import serve
from keyless_gateway.session import Session

_START_SECONDS = 60


@dataclass(frozen=True)
class Pod:
    engine: Engine
    plan: Plan
    run_id: str
    image: str
    helper: Helper
    mounts: Mounts
    env: Mapping[str, str]

    async def start(
        self, stack: AsyncExitStack, session: Session, furniture: furnishing.Furniture
    ) -> Container:
        """All of it ends when the stack does."""
        engine, api, mounts = self.engine, self.engine.api, self.mounts
        budget = disk.budget(self.plan.settings, engine)
        await mounts.settle_owners(stack, self.helper)
        with open_handover() as handover:
            config = sidecar_config(self.helper.image, str(handover.folder))
            sidecar = await stack.enter_async_context(
                engine.container("sidecar", config, f"keyless-{self.run_id}-net")
            )
            sidecar_streams = stack.enter_context(closing(await engine.attach(sidecar)))
            config = confinement.sandbox_config(self.plan.settings, self.image, sidecar, engine.info, budget)
            config["Env"] = [f"{name}={value}" for name, value in self.env.items()]
            config["HostConfig"]["Mounts"] = mounts.for_engine()
            sandbox = await stack.enter_async_context(
                engine.container("sandbox", config, f"keyless-{self.run_id}")
            )
            async with trio.open_nursery() as preparing:
                preparing.start_soon(furnishing.furnish, engine, sandbox, furniture)
                await engine.call(api.start, sidecar)
                wire = stack.enter_context(closing(await handover.receive(sidecar_streams)))

        applied = (await engine.call(api.inspect_container, sandbox))["HostConfig"]
        confinement.check_applied(config["HostConfig"], applied)
        keeper = Keeper(stack.enter_context(closing(await engine.attach(sandbox))))
        container = Container(engine, sandbox, keeper, self.helper)
        background = await stack.enter_async_context(open_background())
        background.start(serve, wire, session)
        background.start(keeper.listen)
        await engine.call(api.start, sandbox)
        if await keeper.oom_kills(patience=_START_SECONDS) is None:
            words = keeper.last_words.decode(errors="replace").strip()
            raise EngineError(
                f"the image did not start. It needs a /bin/sh that runs on this machine. {words}"
            )
        if budget:
            background.start(disk.enforce, container, budget, mounts.writable)
        return container
