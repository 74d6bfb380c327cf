"""Moves an allowed request's body up and its response down, each as fast as the other end reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import trio
from mitmproxy.http import Request, Response
from wsproto.utilities import generate_accept_token

from keyless_gateway.admission.grants import Grant
from keyless_gateway.audit.entry import Entry
from keyless_gateway.budgets import Meter
from keyless_gateway.company_proxy import refused_by
from keyless_gateway.dialler import Dialled
from keyless_gateway.errors import Broken, Refusal, refusal, ungrouped
from keyless_gateway.http import inspecting, requests
from keyless_gateway.http.channel import Channel, is_unframed
from keyless_gateway.http.outgoing import Outgoing
from keyless_gateway.http.websockets import WebSocket
from keyless_gateway.inspectors.documents import Documents
from keyless_gateway.inspectors.seam import Reply
from keyless_gateway.scrub.needle import Needle
from keyless_gateway.scrub.response import ResponseScrubber
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.session import Session
from keyless_policies.addresses import Scope, scope_of
from keyless_policies.reasons import Reason


@dataclass(eq=False)
class Relay:
    """Raises Refusal if the upstream fails, and Broken if the sandbox's side does."""

    client: Channel
    upstream: Channel
    outgoing: Outgoing
    session: Session
    entry: Entry
    grant: Grant
    dialled: Dialled
    meter: Meter

    async def run(self, head: Request) -> None:
        client, upstream = self.client, self.upstream
        upstream.send_head(head, has_body=client.has_body)
        if not client.has_body:
            upstream.finish()
            return await self._download()
        if self.outgoing.body and not self.outgoing.chunks:  # with the head, as it may hold a real value too
            with suppress(Broken):
                upstream.write_now(self.outgoing.body)
            self.entry.sent, self.outgoing.body = len(self.outgoing.body), None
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
                    self.session.quotas.hold(self.outgoing, chunks.held)
                self.entry.sent += len(data)
                data = None
            if chunks:
                await upstream.write(chunks.finish())
            if trailers := client.trailers:
                requests.check_fields(trailers.fields)
            upstream.finish(trailers)

    async def _download(self) -> None:
        client, upstream, reply, data = self.client, self.upstream, None, b""
        hold = partial(self.session.quotas.hold, self)
        try:
            response = await upstream.response()
            if self.grant.watching or self.meter.is_running:
                reply = self._reply(response)
                data, self.entry.scrubbed = await inspecting.rewritten(reply, upstream, hold)
                self.entry.received = len(data)
        except Broken as error:
            raise self._failed(f"gave no whole response: {error}") from None
        was_unframed, scrubber = is_unframed(response), self._scrubber_for(response)
        usage, edit, watch = self._readers(reply) if reply else (None, None, None)
        scrubbing = scrubber and ResponseScrubber(scrubber, response, has_body=upstream.has_body)

        def passed_on(data: bytes, is_last: bool) -> Iterable[bytes]:
            return scrubbing.feed(data, is_last=is_last) if scrubbing else (data,)

        try:
            if response.status_code == 101:
                return await self._websocket(response)
            if is_unframed(response) and not was_unframed and client.request.is_http11:
                response.http_version = "HTTP/1.1"
                response.headers["Transfer-Encoding"] = "chunked"
            await self._send_head(response, has_body=upstream.has_body)
            while data := data or await self._read():
                if watch:
                    await self._send(watch(data))
                if edit:
                    await self._send(each for piece in edit.feed(data) for each in passed_on(piece, False))
                else:
                    await self._send(passed_on(data, upstream.received_all and not upstream.unread))
                if scrubbing or usage:
                    hold((scrubbing.held if scrubbing else 0) + (len(usage.held) if usage else 0))
                data = b""
            if edit:
                await self._send(passed_on(edit.finish(), True))
            if usage:
                usage.finish()
                self.meter.end_response()
            if scrubbing:
                await client.write(scrubbing.finish())
                if upstream.trailers:
                    scrubbing.scrub_fields(upstream.trailers)
            client.finish(upstream.trailers)
        finally:
            self.entry.scrubbed += scrubbing.count if scrubbing else 0

    def _readers(
        self, reply: Reply
    ) -> tuple[Documents | None, inspecting.Editing | None, Callable[[bytes], Iterator[bytes]] | None]:
        """What counts its usage, what changes it, and what only looks."""
        head, call = reply.head, self.grant.facts.call
        if head.status_code == 101 or not self.upstream.has_body:
            return None, None, inspecting.watching(reply, [])
        is_counted = self.meter.is_running and head.status_code < 300
        usage = self.meter.reader(head.headers.get("content-type", "")) if is_counted else None
        editors = [usage] if usage and call and call.hides_usage else []
        watch = inspecting.watching(reply, [usage.feed] if usage and not editors else [])
        return usage, inspecting.editing(reply, editors), watch

    @property
    def _scrubber(self) -> Scrubber | None:
        return self.session.vault.scrubber if self.grant.is_scrubbed else None

    def _reply(self, response: Response) -> Reply:
        address, session = self.dialled.address, self.session
        is_private = address is not None and scope_of(address) is Scope.PRIVATE
        return Reply(self.grant, response, is_private, session.vault.keep_token, session.links.keep)

    def _scrubber_for(self, response: Response) -> Scrubber | None:
        proxy = self.dialled.forwarder
        if proxy and response.status_code == 407:
            raise refused_by(proxy, 407)
        # A proxy's error page can repeat the request that it got, as can its answer to TRACE.
        if (
            proxy
            and proxy.credentials
            and (response.status_code >= 400 or self.client.request.method == "TRACE")
        ):
            others = self._scrubber.needles if self._scrubber else ()
            return Scrubber([*others, Needle(proxy.credentials, b"x" * len(proxy.credentials))])
        return self._scrubber

    async def _websocket(self, response: Response) -> None:
        client, request = self.client, self.client.request
        proof = generate_accept_token(request.headers.get("sec-websocket-key", "").encode(errors="replace"))
        accepted = response.headers.get("sec-websocket-accept") == proof.decode()
        if client.has_body or not (requests.wants_websocket(request) and accepted):
            raise self._failed("switched to a protocol other than WebSocket")
        extensions = response.headers.get("sec-websocket-extensions", "")
        outgoing = self.outgoing if self.grant.api or self.grant.swappable("websocket") else None
        meter = self.meter if self.grant.api else None
        socket = WebSocket(extensions, outgoing, self._scrubber, meter, self.entry, self.session.quotas)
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
        return refusal(Reason.UPSTREAM_FAILED, f"{self.grant.request.host} {how}.")
