"""Moves an allowed request's body up and its response down, each as fast as the other end reads."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import trio
from mitmproxy.http import Request, Response
from wsproto.utilities import generate_accept_token

from keyless_gateway.audit.entry import Entry
from keyless_gateway.company_proxy import refused_by
from keyless_gateway.errors import Broken, Refusal, refusal, ungrouped
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel, is_unframed
from keyless_gateway.http.outgoing import Outgoing
from keyless_gateway.http.tokens import captured_body
from keyless_gateway.http.websockets import WebSocket
from keyless_gateway.links import LinkReader
from keyless_gateway.quotas import Quotas
from keyless_gateway.scrub.needle import Needle
from keyless_gateway.scrub.response import ResponseScrubber
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.secrets.capture import Capture
from keyless_policies.proxies import Proxy
from keyless_policies.reasons import Reason


@dataclass(eq=False)
class Relay:
    """Raises Refusal if the upstream fails, and Broken if the sandbox's side does."""

    client: Channel
    upstream: Channel
    outgoing: Outgoing
    entry: Entry
    quotas: Quotas
    host: str
    scrubber: Scrubber | None
    capture: Capture | None
    forwarder: Proxy | None
    watch_links: Callable[[Response], LinkReader | None] | None = None

    async def run(self, head: Request) -> None:
        client, upstream = self.client, self.upstream
        upstream.send_head(head, has_body=client.has_body)
        if not client.has_body:
            upstream.finish()
            return await self._download()
        client.ask_for_body()
        with ungrouped():
            async with trio.open_nursery() as nursery:
                upstream.on_failure = lambda: nursery.cancel_scope.cancel() if client.sent_all else None
                nursery.start_soon(self._upload)
                await self._download()
                if upstream.failure or (self.entry.status or 0) >= 400:
                    nursery.cancel_scope.cancel()

    async def _upload(self) -> None:
        client, upstream, chunks = self.client, self.upstream, self.outgoing.chunks
        # If the upstream stops listening, its response or its silence tells the client.
        with suppress(Broken):
            data = self.outgoing.body
            while data := data or await client.read():
                for piece in chunks.feed(data) if chunks else (data,):
                    await upstream.write(piece)
                if chunks:
                    self.quotas.hold(self.outgoing, chunks.held)
                self.entry.sent += len(data)
                data = None
            if chunks:
                await upstream.write(chunks.finish())
            if trailers := client.trailers:
                requests.check_fields(trailers.fields)
            upstream.finish(trailers)

    async def _download(self) -> None:
        client, upstream = self.client, self.upstream
        try:
            response = await upstream.response()
            hold = partial(self.quotas.hold, self)
            data = await captured_body(self.capture, upstream, response, hold) if self.capture else b""
        except Broken as error:
            raise self._failed(f"gave no whole response: {error}") from None
        if self.capture:
            self.entry.received, self.entry.scrubbed = len(data), self.capture.count
        links = self.watch_links(response) if self.watch_links else None
        was_unframed, scrubber = is_unframed(response), self._scrubber_for(response)
        scrubbing = scrubber and ResponseScrubber(scrubber, response, has_body=upstream.has_body)
        try:
            if response.status_code == 101:
                return await self._websocket(response)
            if is_unframed(response) and not was_unframed and client.request.is_http11:
                response.http_version = "HTTP/1.1"
                response.headers["Transfer-Encoding"] = "chunked"
            await self._send_head(response, has_body=upstream.has_body)
            while data := data or await self._read():
                if links:
                    await self._send(links.feed(data))
                await self._send(
                    scrubbing.feed(data, is_last=upstream.received_all and not upstream.unread)
                    if scrubbing
                    else (data,)
                )
                if scrubbing:
                    hold(scrubbing.held)
                data = b""
            if scrubbing:
                await client.write(scrubbing.finish())
                if upstream.trailers:
                    scrubbing.scrub_fields(upstream.trailers)
            client.finish(upstream.trailers)
        finally:
            self.entry.scrubbed += scrubbing.count if scrubbing else 0

    def _scrubber_for(self, response: Response) -> Scrubber | None:
        proxy = self.forwarder
        if proxy and response.status_code == 407:
            raise refused_by(proxy, 407)
        # A proxy's error page can repeat the request that it got, as can its answer to TRACE.
        if (
            proxy
            and proxy.credentials
            and (response.status_code >= 400 or self.client.request.method == "TRACE")
        ):
            others = self.scrubber.needles if self.scrubber else ()
            return Scrubber([*others, Needle(proxy.credentials, b"x" * len(proxy.credentials))])
        return self.scrubber

    async def _websocket(self, response: Response) -> None:
        client, request = self.client, self.client.request
        proof = generate_accept_token(request.headers.get("sec-websocket-key", "").encode(errors="replace"))
        accepted = response.headers.get("sec-websocket-accept") == proof.decode()
        if client.has_body or not (requests.wants_websocket(request) and accepted):
            raise self._failed("switched to a protocol other than WebSocket")
        extensions = response.headers.get("sec-websocket-extensions", "")
        socket = WebSocket(extensions, self.outgoing, self.scrubber, self.entry, self.quotas)
        await self._send_head(response, has_body=False)
        client.switch_protocols()
        self.upstream.switch_protocols()
        await socket.carry(client, self.upstream, self._read)

    async def _send_head(self, response: Response, *, has_body: bool) -> None:
        await self.client.writable()
        self.client.send_head(response, has_body=has_body)
        self.entry.status = response.status_code

    async def _read(self) -> bytes:
        try:
            data = await self.upstream.read()
        except Broken as error:
            raise self._failed(f"cut its response short: {error}") from None
        self.entry.received += len(data)
        return data

    async def _send(self, pieces: Iterable[bytes]) -> None:
        for index, piece in enumerate(pieces):
            if index:  # a small compressed chunk can take long to inflate, and others are waiting
                await trio.lowlevel.checkpoint()
            await self.client.write(piece)

    def _failed(self, how: str) -> Refusal:
        return refusal(Reason.UPSTREAM_FAILED, f"{self.host} {how}.")
