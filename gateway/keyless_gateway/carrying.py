"""Carries a connection's bytes both ways unread, and counts them."""

from collections.abc import Awaitable, Callable

import trio

from keyless_gateway.audit.entry import Entry
from keyless_gateway.errors import AuditError, Broken, ungrouped
from keyless_gateway.session import Session
from keyless_gateway.streams import ByteStream
from keyless_policies.decide import Decision
from keyless_policies.hosts import LOCALHOST
from keyless_policies.reasons import Reason


async def carry(inside: ByteStream, outside: ByteStream, entry: Entry) -> None:
    async def send() -> None:
        while data := await inside.receive():
            await outside.send(data)
            entry.sent += len(data)
        await outside.send_eof()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        while data := await outside.receive():
            await inside.send(data)
            entry.received += len(data)
        await inside.send_eof()


async def carry_in(
    session: Session,
    visitor: ByteStream,
    connect: Callable[[], Awaitable[ByteStream]],
    port: int,
    host_port: int,
) -> None:
    """A connection to a published port. What the sandbox answers leaves it, so the record comes first."""
    entry, inside, clean = session.entry("published", LOCALHOST, port), None, False
    entry.decided(Decision("allow", Reason.ALLOWED_BY_RULE, "--publish"))
    entry.set(host_port=host_port)
    try:
        entry.begin([])
        inside = await connect()
        with ungrouped():
            await carry(inside, visitor, entry)
        clean = True
    except (Broken, AuditError) as error:
        entry.set(error=f"It was cut short: {error}.")
    finally:
        for stream in filter(None, (visitor, inside)):
            stream.close(reset=not clean)
        entry.end_if_possible()
