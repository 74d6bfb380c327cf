"""The upstream connections of one client connection. None is ever shared with another client."""

from contextlib import nullcontext

import trio

from keyless_gateway import dialler, limits
from keyless_gateway.dialler import Dialled
from keyless_gateway.http.channel import Channel
from keyless_gateway.http.peer import Peer
from keyless_gateway.layers.base import new_context
from keyless_gateway.layers.http1 import Http1Client
from keyless_gateway.layers.http2 import Http2Client
from keyless_gateway.passage import Passage
from keyless_policies.decide import Judge


class Upstreams:
    def __init__(self, nursery: trio.Nursery, *, offer_http2: bool) -> None:
        self._nursery = nursery
        self._offer_http2 = offer_http2
        self._may_multiplex = offer_http2
        self._dialling = trio.Lock()
        self._peers: dict[Peer, tuple[Judge, Dialled]] = {}

    def reuse(self, passage: Passage) -> Channel | None:
        """A channel on an open connection. Send its head before the next checkpoint, or it may be taken."""
        current = passage.session.snapshot.judge
        for peer, (judge, dialled) in self._peers.items():
            usable = judge is current and not peer.closing and peer.writable and peer.layer.has_room()
            # Another rule may have opened this address, so it is vetted for each request.
            if usable and passage.may_reach(dialled.at(passage.facts)):
                return peer.open_channel()
        return None

    async def open(self, passage: Passage) -> Channel:
        # Requests that arrive together wait for the first one's connection, if they might all fit on it.
        async with self._dialling if self._may_multiplex else nullcontext():
            if self._may_multiplex and (channel := self.reuse(passage)):
                return channel
            request, judge = passage.request, passage.session.snapshot.judge
            dialled = await dialler.dial(passage, plain=not (request.tls or self._offer_http2))
            stream = dialled.stream
            if request.tls:
                protocols = ("h2", "http/1.1") if self._offer_http2 else ("http/1.1",)
                stream = await dialler.secure(stream, dialled.way, request, protocols)
                self._may_multiplex = stream.protocol == "h2"
            peer = Peer(stream, (Http2Client if self._may_multiplex else Http1Client)(new_context()))
            self._peers[peer] = (judge, dialled)
            self._nursery.start_soon(self._run, peer)
            return peer.open_channel()

    def dialled(self, channel: Channel) -> Dialled:
        return self._peers[channel.peer][1]

    def prune(self) -> None:
        idle = [peer for peer in self._peers if not peer.channels and not peer.closing]
        for peer in idle[: -limits.IDLE_UPSTREAMS_PER_CONNECTION]:
            _retire(peer)

    def close(self) -> None:
        for peer in self._peers:
            _retire(peer)

    async def _run(self, peer: Peer) -> None:
        try:
            await peer.run()
        finally:
            del self._peers[peer]


def _retire(peer: Peer) -> None:
    peer.close()
    peer.scope.relative_deadline = limits.DISCARD_SECONDS
