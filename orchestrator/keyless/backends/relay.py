"""The wire for an engine anywhere: the sidecar carries the sandbox's traffic over its standard streams."""

from contextlib import suppress
from functools import partial
from typing import Any

import trio

from keyless.guest.multiplexer import TrioMultiplexer
from keyless.guest.program.framing import Channel
from keyless.guest.program.sidecar import MOST_CONNECTIONS, PLACE
from keyless_gateway import Incoming, Query

_QUERIES_WAITING = 1024


class RelayWire:
    def __init__(self) -> None:
        self.ready = trio.Event()
        self.multiplexer = TrioMultiplexer(self._arrive, self._ask)
        self._arrivals, self._arrived = trio.open_memory_channel[Incoming](MOST_CONNECTIONS)
        self._asked, self._queries = trio.open_memory_channel[Query](_QUERIES_WAITING)

    async def accept(self) -> Incoming:
        return await self._arrived.receive()

    async def next_query(self) -> Query:
        return await self._queries.receive()

    def _arrive(self, channel: Channel, request: dict[str, Any]) -> None:
        match request:
            case {"address": str(address), "port": int(port)} if (
                len(self.multiplexer.channels) <= MOST_CONNECTIONS
            ):
                self._arrivals.send_nowait(Incoming(channel, address, port, _source_in(request)))
            case _:
                raise ValueError("not a connection")

    def _ask(self, payload: bytes) -> None:
        if not payload:
            return self.ready.set()
        with suppress(trio.WouldBlock):  # DNS clients ask again
            self._asked.send_nowait(Query(payload[PLACE.size :], partial(self._reply, payload[: PLACE.size])))

    async def _reply(self, sender: bytes, answer: bytes) -> None:
        self.multiplexer.send_datagram(sender + answer)


def _source_in(request: dict[str, Any]) -> tuple[str, int] | None:
    match request:
        case {"source": [str(address), int(port)]}:
            return address, port
    return None
