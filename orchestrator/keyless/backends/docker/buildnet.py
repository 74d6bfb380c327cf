"""The network that a build's containers join. It has only loopback, and relays to a gateway."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import trio

from keyless.backends.docker import sidecar
from keyless.backends.docker.engine import Engine
from keyless.backends.relay import RelayWire
from keyless.host.background import open_background
from keyless_gateway import ByteStream, SessionHandle, load_protocols, ungrouped

_PORT = 3128
_START_SECONDS = 60


@asynccontextmanager
async def open_network(
    engine: Engine, session: SessionHandle, image: str, *, is_sidecar: bool
) -> AsyncIterator[tuple[str, dict[str, str]]]:
    """The sidecar's own build has no sidecar. There, a few lines of Perl stand in as an explicit proxy for apt."""

    async def carry() -> None:
        await wire.multiplexer.run(streams)
        starting.cancel()

    async def accept() -> ByteStream:
        return (await wire.accept()).stream

    config, wire, token = sidecar.sidecar_config(image, None, ""), RelayWire(), secrets.token_hex(16)
    proxy = (
        {}
        if is_sidecar
        else {f"{scheme}_proxy": f"http://build:{token}@127.0.0.1:{_PORT}" for scheme in ("http", "https")}
    )
    if proxy:
        config["Entrypoint"] = ["perl", "-e", Path(__file__).with_name("relay.pl").read_text(), str(_PORT)]
    load_protocols()
    with ungrouped():
        async with engine.container("sidecar", config) as container:
            with closing(await engine.attach(container)) as streams:
                await engine.call(engine.api.start, container)
                async with open_background() as background:
                    with trio.move_on_after(_START_SECONDS) as starting:
                        background.start(carry)
                        await wire.ready.wait()
                    if not wire.ready.is_set():
                        raise sidecar.failure(streams)
                    background.start(session.serve_proxy, accept, token) if proxy else background.start(
                        session.serve, wire
                    )
                    yield container, proxy
