"""Carries a WebSocket once its handshake is done."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from wsproto.frame_protocol import Opcode

from keyless_gateway.audit.entry import Entry
from keyless_gateway.budgets import Meter
from keyless_gateway.errors import Broken, Refusal, ungrouped
from keyless_gateway.http.channel import Channel
from keyless_gateway.http.outgoing import Outgoing
from keyless_gateway.http.refusals import refusal_response
from keyless_gateway.quotas import Quotas
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.scrub.websocket import Frames, Message

_POLICY_VIOLATION = 1008


class WebSocket:
    def __init__(
        self,
        extensions: str,
        outgoing: Outgoing | None,
        scrubber: Scrubber | None,
        meter: Meter | None,
        entry: Entry,
        quotas: Quotas,
    ) -> None:
        self._up = Frames(extensions, from_server=False) if outgoing else None
        self._down = Frames(extensions, from_server=True) if scrubber or meter else None
        self._outgoing = outgoing
        self._scrubber = scrubber
        self._meter = meter
        self._entry = entry
        self._quotas = quotas

    async def carry(
        self, client: Channel, upstream: Channel, read_upstream: Callable[[], Awaitable[bytes]]
    ) -> None:
        async def upload() -> None:
            with suppress(Broken):
                while data := await client.read():
                    await self._pass_on(data, self._up, self._swapped, upstream)
                    self._entry.sent += len(data)
            if client.received_all:
                nursery.cancel_scope.cancel()

        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(upload)
                    while data := await read_upstream():
                        await self._pass_on(data, self._down, self._scrubbed, client)
                    nursery.cancel_scope.cancel()
        except Refusal as refused:
            if self._meter and self._down:  # as a model API says what went wrong
                error = json.loads(refusal_response(refused.decision, close=True).text or "")
                event = json.dumps({"type": "error", "status": 400, **error}).encode()
                for message in (Message(Opcode.TEXT, event), Message(Opcode.CLOSE, b"", _POLICY_VIOLATION)):
                    client.write_now(self._down.write(message))
            raise
        finally:
            self._quotas.hold(self._up, 0)
            self._quotas.hold(self._down, 0)

    async def _pass_on(
        self, data: bytes, frames: Frames | None, change: Callable[[Message], Awaitable[bytes]], sink: Channel
    ) -> None:
        if frames is None:
            return await sink.write(data)
        for index, message in enumerate(frames.read(data)):
            if index:  # a small compressed chunk can take long to inflate, and others are waiting
                await trio.lowlevel.checkpoint()
            self._quotas.hold(frames, len(message.data) if message else frames.held)
            if message:
                await sink.writable()  # before a real value goes in, so that nothing waits after
                await sink.write(frames.write(message._replace(data=await change(message))))
        self._quotas.hold(frames, frames.held)

    async def _swapped(self, message: Message) -> bytes:
        assert self._outgoing
        return message.data if message.opcode.iscontrol() else await self._outgoing.swap_message(message.data)

    async def _scrubbed(self, message: Message) -> bytes:
        if self._meter and not message.opcode.iscontrol():
            self._meter.see_message(message.data)
        if not self._scrubber:
            return message.data
        clean, count = self._scrubber.scrub(message.data, keep_length=not message.is_text)
        self._entry.scrubbed += count
        return clean
