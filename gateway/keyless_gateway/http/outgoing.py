"""Has inspectors read a request, and gives it its real credentials: in its head, body, signature or messages."""

import base64
from dataclasses import replace
from functools import partial

from mitmproxy.http import Request as Head

from keyless_gateway import limits
from keyless_gateway.admission.facts import Sighting
from keyless_gateway.admission.grants import Grant
from keyless_gateway.admission.heads import BASIC, Fields, basic_credentials
from keyless_gateway.errors import body_too_large
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel
from keyless_gateway.inspectors.seam import Submission
from keyless_gateway.passage import Passage
from keyless_gateway.scrub.codings import coding_named
from keyless_gateway.scrub.response import drop_checksums
from keyless_gateway.secrets import escapes
from keyless_gateway.secrets.sigv4 import Chunks, Signature


class Outgoing:
    def __init__(self, passage: Passage, client: Channel) -> None:
        self.body: bytes | None = None  # as it is to be sent, if it had to be read first
        self.chunks: Chunks | None = None
        self._passage = passage
        self._vault = vault = passage.session.vault
        self._client = client
        self._is_read = False
        self._submission = Submission(client.request, b"", vault.placeholders_in, vault.placeholder_signer)

    async def inspect(self, grant: Grant) -> None:
        """Adds to the passage's facts. The grant may be stale by then, but facts do not depend on it."""
        passage, inspector = self._passage, grant.unread[0]
        if not self._is_read and inspector.needs_body(grant, self._client.request):
            self._submission, self._is_read = replace(self._submission, body=await self._read_body()), True
        found = inspector.read_request(grant, self._submission)
        passage.session.quotas.hold(self, self._submission.held)
        passage.learn(replace(passage.facts, found=(*passage.facts.found, (inspector.name, found))))
        rules = grant.snapshot.judge.rules_for(grant.request.host, grant.request.port).conditional
        if named := [values for rule in rules for key, values in rule.conditions if key == inspector.name]:
            passage.entry.set(
                **{inspector.name: sorted(inspector.recordable(frozenset().union(*named), found))}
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
        self.body = self._submission.body if self._is_read else None
        if "body" in by_place:
            self._swap_body(grant, by_place["body"], head)
        for swap in by_place.get("signature", [])[:1]:
            signature = Signature(request)
            signature.verify(
                self._vault.placeholder_signer(swap.secret, signature.scope), self._submission.body
            )
            self.chunks = signature.sign_again(self._vault.signer(grant, swap, signature.scope), head)
        return head

    async def swap_message(self, message: bytes) -> bytes:
        """Send the result with no wait."""
        if not (names := set(self._vault.placeholders_in(message).values())):
            return message
        grant = await self._passage.grant_for_message(sorted(names))
        swaps = [swap for swap in grant.swaps if swap.place == "websocket"]
        return self._swapped(grant, swaps, message, escapes.for_content("", message))

    async def _read_body(self) -> bytes:
        client = self._client
        if int(client.request.headers.get("content-length", "0")) > limits.BODY_BYTES:
            raise body_too_large()
        if not client.has_body:
            return b""
        client.ask_for_body()
        body = await client.read_all(limits.BODY_BYTES, partial(self._passage.session.quotas.hold, self))
        if body is None:
            raise body_too_large()
        return body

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

    def _swap_body(self, grant: Grant, swaps: list[Sighting], head: Head) -> None:
        headers, plain = head.headers, self._submission.plain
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
