"""The framing on trio, and a command's streams over one of its channels."""

from collections.abc import AsyncIterable
from contextlib import suppress
from typing import cast

import trio

from keyless.guest.program.framing import Channel, Multiplexer
from keyless_gateway import Broken, ByteStream


class TrioMultiplexer(Multiplexer):
    new_lot = trio.lowlevel.ParkingLot
    Broken = Broken

    async def pause(self) -> None:
        await trio.lowlevel.checkpoint()

    async def run(self, stream: ByteStream) -> bool:
        """Returns when the stream has ended, or with False when the other end has stopped making sense."""

        async def write() -> None:
            with suppress(Broken):
                while True:
                    await stream.send(cast(bytes, await self.next_output()))  # not copied

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(write)
                sensible = await self._read(stream)
                nursery.cancel_scope.cancel()
            return sensible
        finally:
            self.break_off()

    async def _read(self, stream: ByteStream) -> bool:
        try:
            with suppress(Broken):
                while data := await stream.receive():
                    self.feed(data)
        except ValueError:
            return False
        return True


async def send_input(channel: Channel, stdin: AsyncIterable[bytes]) -> None:
    with suppress(Broken):
        async for data in stdin:
            await channel.send(data)
    await channel.send_eof()


class ChannelProcess:
    """A command at the other end of a channel."""

    _channel: Channel

    def __init__(self) -> None:
        self._attached = trio.Event()

    async def signal(self, name: str) -> None:
        await self._attached.wait()
        self._channel.note(signal=name)

    async def resize(self, rows: int, columns: int) -> None:
        await self._attached.wait()
        self._channel.note(resize=[rows, columns])

    def _attach(self, channel: Channel) -> None:
        self._channel = channel
        self._attached.set()
