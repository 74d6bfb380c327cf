"""Moves an allowed request's body up and its response down, each as fast as the other end reads."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import trio
from mitmproxy.http import Headers, Request, Response
from wsproto.utilities import generate_accept_token

from keyless_gateway.audit.entry import Entry
from keyless_gateway.errors import Broken, Refusal, refusal, ungrouped
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel, is_unframed
from keyless_gateway.links import LinkReader
from keyless_gateway.scrub.response import ResponseScrubber
from keyless_gateway.scrub.scrubber import Scrubber
from keyless_gateway.scrub.websocket import FrameScrubber
from keyless_policies.reasons import Reason


class Relay:
    """Raises Refusal if the upstream fails, and Broken if the sandbox's side does."""

    def __init__(
        self, client: Channel, upstream: Channel, entry: Entry, scrubber: Scrubber | None, host: str
    ):
        self._client = client
        self._upstream = upstream
        self._entry = entry
        self._scrubber = scrubber
        self._host = host
        self.watch_links: Callable[[Response], LinkReader | None] | None = None

    async def run(self, head: Request) -> None:
        client = self._client
        self._upstream.send_head(head, has_body=client.has_body)
        if not client.has_body:
            self._upstream.finish()
            return await self._download()
        if (
            client.request.headers.get("expect", "").lower() == "100-continue"
            and not client.request.is_http10
        ):
            client.send_head(
                Response(b"HTTP/1.1", 100, b"Continue", Headers(), None, None, 0, None), has_body=True
            )
        with ungrouped():
            async with trio.open_nursery() as nursery:
                self._upstream.on_failure = lambda: nursery.cancel_scope.cancel() if client.sent_all else None
                nursery.start_soon(self._upload)
                await self._download()
                if self._upstream.failure or (self._entry.status or 0) >= 400:
                    nursery.cancel_scope.cancel()

    async def _upload(self) -> None:
        # If the upstream stops listening, its response or its silence tells the client.
        with suppress(Broken):
            while data := await self._client.read():
                await self._upstream.write(data)
                self._entry.sent += len(data)
            if trailers := self._client.trailers:
                requests.check_fields(trailers.fields)
            if not self._client.switched:
                self._upstream.finish(trailers)

    async def _download(self) -> None:
        client, upstream = self._client, self._upstream
        try:
            response = await upstream.response()
        except Broken as error:
            raise self._failed(f"gave no response: {error}") from None
        links = self.watch_links(response) if self.watch_links else None
        was_unframed = is_unframed(response)
        scrubbing = self._scrubber and ResponseScrubber(self._scrubber, response, has_body=upstream.has_body)
        try:
            if response.status_code == 101:
                return await self._websocket(response)
            if is_unframed(response) and not was_unframed and client.request.is_http11:
                response.http_version = "HTTP/1.1"
                response.headers["Transfer-Encoding"] = "chunked"
            await self._send_head(response, has_body=upstream.has_body)
            while data := await self._read():
                if links:
                    await self._send(links.feed(data))
                await self._send(scrubbing.feed(data) if scrubbing else (data,))
            if scrubbing:
                await client.write(scrubbing.finish())
                if upstream.trailers:
                    scrubbing.scrub_fields(upstream.trailers)
            client.finish(upstream.trailers)
        finally:
            self._entry.scrubbed += scrubbing.count if scrubbing else 0

    async def _websocket(self, response: Response) -> None:
        client, request = self._client, self._client.request
        proof = generate_accept_token(request.headers.get("sec-websocket-key", "").encode(errors="replace"))
        accepted = response.headers.get("sec-websocket-accept") == proof.decode()
        if client.has_body or not (requests.wants_websocket(request) and accepted):
            raise self._failed("switched to a protocol other than WebSocket")
        extensions = response.headers.get("sec-websocket-extensions", "")
        frames = self._scrubber and FrameScrubber(self._scrubber, extensions)
        await self._send_head(response, has_body=False)
        client.switch_protocols()
        self._upstream.switch_protocols()

        async def upload() -> None:
            await self._upload()
            if client.received_all:
                nursery.cancel_scope.cancel()

        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(upload)
                    while data := await self._read():
                        await self._send(frames.feed(data) if frames else (data,))
                    nursery.cancel_scope.cancel()
        finally:
            self._entry.scrubbed += frames.count if frames else 0

    async def _send_head(self, response: Response, *, has_body: bool) -> None:
        await self._client.writable()
        self._client.send_head(response, has_body=has_body)
        self._entry.status = response.status_code

    async def _read(self) -> bytes:
        try:
            data = await self._upstream.read()
        except Broken as error:
            raise self._failed(f"cut its response short: {error}") from None
        self._entry.received += len(data)
        return data

    async def _send(self, pieces: Iterable[bytes]) -> None:
        for index, piece in enumerate(pieces):
            if index:  # a small compressed chunk can take long to inflate, and others are waiting
                await trio.lowlevel.checkpoint()
            await self._client.write(piece)

    def _failed(self, how: str) -> Refusal:
        return refusal(Reason.UPSTREAM_FAILED, f"{self._host} {how}.")
