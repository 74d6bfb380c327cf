"""The driver: feeds one connection's bytes to a mitmproxy layer, and carries out its commands."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

import trio
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layers import http

from keyless_gateway import limits
from keyless_gateway.errors import Broken
from keyless_gateway.http.channel import Channel
from keyless_gateway.layers.base import ConnectionLayer, Malformed
from keyless_gateway.streams import ByteStream
from keyless_policies.decide import Decision

# A peer that asks for acknowledgements and never reads them is not listened to past this.
_OUTPUT_CEILING = 4 * limits.MIB


class Peer:
    """One HTTP connection, to the sandbox or to an upstream."""

    def __init__(
        self,
        stream: ByteStream,
        layer: ConnectionLayer,
        on_request: Callable[[Channel], None] | None = None,
        on_malformed: Callable[[Decision], None] | None = None,
    ) -> None:
        self.layer = layer
        self.channels: dict[int, Channel] = {}
        self.closing = False
        self.writable = True
        self.scope = trio.CancelScope()
        self.progress = trio.lowlevel.ParkingLot()
        self._stream = stream
        self._on_request = on_request
        self._on_malformed = on_malformed
        self._output = bytearray()
        self._sending = False
        self._output_ready = trio.lowlevel.ParkingLot()
        self._ids = count(1, 2)
        self.feed(events.Start())

    async def run(self, received: bytes = b"") -> None:
        clean = False
        try:
            with self.scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._read, received)
                    await self._write()
                    await trio.lowlevel.checkpoint_if_cancelled()  # an abort must not end cleanly
                    clean = True
                    # Closing with input unread sends a reset, which can overtake our last bytes.
                    nursery.cancel_scope.relative_deadline = limits.LINGER_SECONDS
                    with suppress(Broken):
                        await self._stream.send_eof()
        finally:
            self.close()
            self._stream.close(reset=not clean)

    def open_channel(self) -> Channel:
        channel = Channel(self, next(self._ids))
        self.channels[channel.id] = channel
        return channel

    def feed(self, event: events.Event) -> None:
        for command in self.layer.handle_event(event):
            if isinstance(command, commands.SendData):
                self.queue(command.data)
            elif isinstance(command, http.ReceiveHttp):
                self._route(command.event)
            elif isinstance(command, commands.CloseConnection):
                self.closing = True
            elif isinstance(command, Malformed) and self._on_malformed:
                self._on_malformed(command.decision)
                self.closing = True
            elif not isinstance(command, commands.Log):  # log lines quote traffic
                raise NotImplementedError(type(command).__name__)
        if self.closing:
            self.close()

    def queue(self, data: bytes) -> None:
        if data and self.writable:
            self._output += data
            self._output_ready.unpark_all()

    @property
    def congested(self) -> bool:
        return len(self._output) > limits.BUFFER_BYTES

    def close(self, why: str = "the connection closed") -> None:
        """Close once what is queued has been sent."""
        self.closing = True
        for channel in list(self.channels.values()):
            channel.fail(why)
        self._output_ready.unpark_all()
        self.progress.unpark_all()

    def abort(self, why: str = "the connection closed") -> None:
        """Close now, in a way that the other end sees as an error."""
        self.close(why)
        self.scope.cancel()

    def _route(self, event: http.HttpEvent) -> None:
        if isinstance(event, http.RequestHeaders) and self._on_request:
            self.channels[event.stream_id] = Channel(self, event.stream_id)
            self.channels[event.stream_id].deliver(event)
            self._on_request(self.channels[event.stream_id])
        elif channel := self.channels.get(event.stream_id):
            channel.deliver(event)

    async def _read(self, data: bytes) -> None:
        try:
            while data := data or await self._stream.receive():
                if not self.closing:
                    self.feed(events.DataReceived(self.layer.conn, data))
                    self.progress.unpark_all()
                data = b""
                while not self.closing and self._holds_enough():
                    await self.progress.park()
        except Broken as error:
            self.abort(str(error))
        else:
            if not self.closing:
                self.feed(events.ConnectionClosed(self.layer.conn))
            self.close()

    def _holds_enough(self) -> bool:
        if len(self._output) > _OUTPUT_CEILING:
            return True
        # HTTP/2 is held back stream by stream. Pausing its socket would stall the others too.
        return not self.layer.multiplexed and (
            self.layer.unparsed_bytes() > limits.BUFFER_BYTES
            or any(channel.unread > limits.BUFFER_BYTES for channel in self.channels.values())
        )

    async def flush(self) -> None:
        """Send in the caller's own turn, which saves a streamed event the wait for the writer's.

        Not where streams share the connection, as cancelling the caller would cut the others too.
        """
        if self._output and not self._sending and not self.layer.multiplexed:
            try:
                await self._send_output()
            except BaseException:
                self.abort()
                raise
            finally:
                if self._output or self.closing:
                    self._output_ready.unpark_all()

    async def _write(self) -> None:
        while self._output or self._sending or not self.closing:
            await (self._send_output() if self._output and not self._sending else self._output_ready.park())

    async def _send_output(self) -> None:
        data, self._output, self._sending = self._output, bytearray(), True
        self.progress.unpark_all()
        try:
            await self._stream.send(bytes(data))
        except Broken:
            # Reading goes on: a server that refuses an upload has often said why before closing.
            self.writable = False
            self._output.clear()
            self.progress.unpark_all()
        finally:
            self._sending = False
