"""A container whose guest is a function of the test's, which may do anything."""

from contextlib import asynccontextmanager

import trio
import trio.testing

from keyless.guest.container import Container
from keyless.guest.program.framing import DATAGRAM, HEAD, OPEN, frame
from keyless.host.background import open_background
from keyless_gateway import Broken, ungrouped


class Pipe:
    """The host's end. `say` is the guest's."""

    complaints = b""

    def __init__(self, reads=True):
        self._said, self._heard = trio.open_memory_channel(0)
        self._reads = reads
        self.opened = trio.Event()

    async def say(self, data):
        await self._said.send(data)

    async def receive(self):
        return await self._heard.receive()

    async def send(self, data):
        if HEAD.unpack_from(data)[0] == OPEN:
            self.opened.set()
        if not self._reads:
            await trio.sleep_forever()

    async def send_eof(self):
        raise Broken

    def close(self, reset=False):
        self.is_closed = True


@asynccontextmanager
async def container_with(behave, *, reads=True):
    """`behave` is called with `say` once the first call, number 1, has been made."""

    async def play():
        await pipe.say(frame(DATAGRAM, 0))
        await pipe.opened.wait()
        await behave(pipe.say)

    async def remove():
        container.was_removed = True

    pipe = Pipe(reads)
    with ungrouped():
        async with open_background() as background:
            background.start(play)
            (container := Container(pipe, background, remove=remove)).was_removed = False
            assert await container.guest.why_not_ready() is None
            yield container
