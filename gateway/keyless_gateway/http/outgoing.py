"""Has inspectors read a request, and gives it its real credentials: in its head, body, signature or messages."""

import base64
from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio
from mitmproxy.http import Request as Head

from keyless_gateway import limits, prices
from keyless_gateway.admission.facts import Sighting
from keyless_gateway.admission.grants import Grant
from keyless_gateway.admission.heads import BASIC, Fields, basic_credentials
from keyless_gateway.errors import Refusal, body_too_large
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel
from keyless_gateway.inspectors import models
from keyless_gateway.inspectors.seam import Enough, Submission
from keyless_gateway.passage import Passage
from keyless_gateway.scrub.codings import coding_named
from keyless_gateway.scrub.response import drop_checksums
from keyless_gateway.secrets import escapes
from keyless_gateway.secrets.sigv4 import Chunks, Signature


async def _load_prices() -> None:
    """Apart from the loop, which all sandboxes share."""
    if not prices.providers.cache_info().currsize:
        await trio.to_thread.run_sync(prices.providers)


class Outgoing:
    def __init__(self, passage: Passage, client: Channel) -> None:
        self.body: bytes | None = None  # as it is to be sent, if it had to be read first
        self.chunks: Chunks | None = None
        self._passage = passage
        self._vault = vault = passage.session.vault
        self._client = client
        self._is_read = False
        self._start = b""  # as it came, of a body that streams on
        self._submission = Submission(client.request, b"", vault.placeholders_in, vault.placeholder_signer)

    async def inspect(self, grant: Grant) -> None:
        """Adds to the passage's facts. The grant may be stale by then, but facts do not depend on it."""
        passage, inspector = self._passage, grant.unread[0]
        if grant.api:
            await _load_prices()
        if not self._is_read and inspector.needs_body(grant, self._client.request):
            most = inspector.most_bytes
            self._submission = replace(self._submission, body=await self._read_body(most), most_bytes=most)
            self._is_read = True
        if enough := inspector.start_needed(grant):
            self._submission.start = (
                self._submission.plain if self._is_read else await self._read_start(enough)
            )
        passage.learn(inspector.facts_from(grant, self._submission, passage.facts))
        passage.session.quotas.hold(self, self._submission.held + len(self._start))
        rules = grant.snapshot.judge.rules_for(grant.request.host, grant.request.port).conditional
        named = [values for rule in rules for key, values in rule.conditions if key == inspector.name]
        passage.entry.set(
            **inspector.row_fields(frozenset[str]().union(*named) if named else None, passage.facts)
        )

    def head(self, grant: Grant, *, http2: bool) -> Head:
        """It also readies the body."""
        request, by_place = self._client.request, dict[str, list[Sighting]]()
        for swap in grant.swaps:
            by_place.setdefault(
                "signature" if grant.snapshot.secrets[swap.secret].signs else swap.place, []
            ).append(swap)
        fields = self._swapped_fields(grant, by_place.get("header", []), request.headers.fields)
        head = requests.for_upstream(request, fields, http2=http2, has_body=self._client.has_body)
        if "path" in by_place or "query" in by_place:
            path, mark, query = head.data.path.partition(b"?")
            path = self._swapped(grant, by_place.get("path", []), path, escapes.for_path)
            head.data.path = (
                path + mark + self._swapped(grant, by_place.get("query", []), query, escapes.for_query)
            )
        self.body = self._submission.body if self._is_read else self._start or None
        hides_usage = bool(grant.api and grant.facts.call and grant.facts.call.hides_usage)
        if hides_usage or "body" in by_place:
            plain = models.asking_for_usage(self._submission.plain) if hides_usage else self._submission.plain
            self._swap_body(grant, by_place.get("body", []), head, plain)
        for swap in by_place.get("signature", [])[:1]:
            signature = Signature(request)
            signature.verify(
                self._vault.placeholder_signer(swap.secret, signature.scope), self._submission.body
            )
            self.chunks = signature.sign_again(self._vault.signer(grant, swap, signature.scope), head)
        return head

    async def swap_message(self, message: bytes) -> bytes:
        """Send the result with no wait."""
        passage = self._passage
        if (call := passage.facts.call) and passage.grant().api:
            await passage.admit_call(models.read_message(message, call))
        if not (names := set(self._vault.placeholders_in(message).values())):
            return message
        grant = await self._passage.grant_for_message(sorted(names))
        swaps = [swap for swap in grant.swaps if swap.place == "websocket"]
        return self._swapped(grant, swaps, message, escapes.for_content("", message))

    async def _read_body(self, most: int) -> bytes:
        client = self._client
        if int(client.request.headers.get("content-length", "0")) > most:
            raise body_too_large(most)
        if not client.has_body:
            return b""
        client.ask_for_body()
        rest = await client.read_all(
            most - len(self._start), partial(self._passage.session.quotas.hold, self)
        )
        if rest is None:
            raise body_too_large(most)
        body, self._start = self._start + rest, b""
        return body

    async def _read_start(self, enough: Enough) -> bytes:
        """Decompressed. It stops short at the limit, and at whatever cannot be decompressed."""
        client, start, plain, is_enough = self._client, bytearray(), bytearray(), False
        client.ask_for_body()
        with suppress(Refusal):
            coding = coding_named(client.request.headers.get("content-encoding", ""))
            while not is_enough and len(start) <= limits.BODY_BYTES and (data := await client.read()):
                start += data
                for piece in coding.decode(data) if coding else (data,):
                    plain += piece
                    if is_enough := enough(plain) or len(plain) > limits.BODY_BYTES:
                        break
                self._passage.session.quotas.hold(self, len(start) + len(plain))
        self._start = bytes(start)
        return bytes(plain)

    def _swapped_fields(self, grant: Grant, swaps: list[Sighting], fields: Fields) -> Fields:
        def swapped(name: bytes, value: bytes) -> bytes:
            if not (here := [swap for swap in swaps if swap.header.encode() == name.lower()]):
                return value
            if (basic := BASIC.fullmatch(value)) and not self._vault.placeholders_in(value):
                return basic[1] + base64.b64encode(
                    self._swapped(grant, here, basic_credentials(value), bytes)
                )
            return self._swapped(grant, here, value, bytes)

        return tuple((name, swapped(name, value)) for name, value in fields) if swaps else fields

    def _swap_body(self, grant: Grant, swaps: list[Sighting], head: Head, plain: bytes) -> None:
        headers = head.headers
        plain = self._swapped(
            grant, swaps, plain, escapes.for_content(headers.get("content-type", ""), plain)
        )
        coding = coding_named(headers.get("content-encoding", ""))
        self.body = coding.encode(plain, last=True) if coding else plain
        self._passage.session.quotas.hold(self, self._submission.held + len(self.body))
        drop_checksums(headers)
        if "content-length" in headers:
            headers["content-length"] = str(len(self.body))

    def _swapped(self, grant: Grant, swaps: list[Sighting], text: bytes, escape: escapes.Escape) -> bytes:
        for swap in swaps:
            text = self._vault.swap(grant, swap, text, escape)
        return text
