"""Serves one sandbox over its wire."""

import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple, Protocol

import trio

from keyless_gateway import dns, limits
from keyless_gateway.errors import Broken, fault
from keyless_gateway.programs import Socket
from keyless_gateway.session import Session
from keyless_gateway.streams import ByteStream
from keyless_policies.decide import deny
from keyless_policies.reasons import Reason


class Incoming(NamedTuple):
    stream: ByteStream
    address: str  # the one that the sandbox connected to
    port: int
    source: tuple[str, int] | None = None  # the sandbox's end


class Query(NamedTuple):
    message: bytes
    reply: Callable[[bytes], Awaitable[None]]


class Wire(Protocol):
    """Everything that one sandbox sends. The wire is the sandbox's identity."""

    async def accept(self) -> Incoming: ...

    async def next_query(self) -> Query: ...


def load_protocols() -> None:
    """Importing mitmproxy takes about as long as starting a container, so let the two overlap."""
    if "keyless_gateway.connection" not in sys.modules:
        threading.Thread(target=import_module, args=["keyless_gateway.connection"]).start()


async def serve(wire: Wire, session: Session) -> None:
    """Runs until cancelled."""
    slots = trio.CapacityLimiter(limits.CONNECTIONS)
    async with session.serving() as nursery:
        nursery.start_soon(_answer_queries, wire, session)
        while True:
            nursery.start_soon(_serve_connection, await wire.accept(), session, slots, nursery)


async def _answer_queries(wire: Wire, session: Session) -> None:
    while True:
        query = await wire.next_query()
        if reply := dns.answer(session, query.message):
            await query.reply(reply)


async def _serve_connection(
    incoming: Incoming, session: Session, slots: trio.CapacityLimiter, nursery: trio.Nursery
) -> None:
    from keyless_gateway.connection import Connection  # see load_protocols

    stream, address, port, source = incoming
    if source and port != dns.PORT:
        session.programs.ask_about(Socket(*source, address, port), nursery)
    host = session.names.host_at(address)
    work = (
        partial(dns.serve_stream, session, stream)
        if port == dns.PORT
        else Connection(session, stream, host, port).serve
    )
    await guarded(work, session, stream, host, port, slots)


async def guarded(
    work: Callable[[], Awaitable[None]],
    session: Session,
    stream: ByteStream,
    host: str,
    port: int | None,
    slots: trio.CapacityLimiter,
) -> None:
    """Serve one connection, so that whatever goes wrong closes it, is recorded, and goes no further."""
    try:
        if not slots.available_tokens:
            message = f"The sandbox already has {limits.CONNECTIONS} connections open."
            session.record("tcp", host, port, deny(Reason.LIMIT_REACHED, message))
            return
        async with slots:
            await work()
    except Broken:
        pass
    except Exception as error:
        session.record("tcp", host, port, fault(error))
    finally:
        stream.close()
