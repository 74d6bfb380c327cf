"""Gives an allowed request its real credentials: in its head, its body, its signature or its messages."""

from functools import partial

from mitmproxy.http import Request as Head

from keyless_gateway import limits
from keyless_gateway.audit.entry import Entry
from keyless_gateway.errors import Refusal, SecretError, refusal
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel
from keyless_gateway.scrub import grpc
from keyless_gateway.scrub.codings import coding_named, decode_whole
from keyless_gateway.scrub.response import drop_checksums
from keyless_gateway.secrets import escapes
from keyless_gateway.secrets.broker import Carried
from keyless_gateway.secrets.sigv4 import Chunks, Signature
from keyless_gateway.session import Session
from keyless_policies.decide import Decision
from keyless_policies.reasons import Reason


class Outgoing:
    def __init__(
        self, session: Session, client: Channel, entry: Entry, decision: Decision, carried: Carried
    ) -> None:
        self.decision = decision  # the latest, if the policy has changed
        self.carried = carried
        self.body: bytes | None = None  # if it had to be read before sending
        self.chunks: Chunks | None = None
        self._session = session
        self._client = client
        self._entry = entry
        self._plain = b""
        self._signature: Signature | None = None

    async def examine(self) -> None:
        """Finds all that the request carries, so that the record can say so."""
        session, client, vault = self._session, self._client, self._session.vault
        for name in self.carried.names:
            if vault.secret(name).signs:
                self._signature = Signature(client.request, partial(vault.signer, name))
                self._signature.verify(await self._read_body() if self._signature.needs_body else b"")
                return
        headers = client.request.headers
        if client.has_body and (wanted := session.broker.swappable("body", self.decision)):
            if grpc.is_framed(headers.get("content-type", "").lower()):
                return
            body = await self._read_body()
            try:
                plain = decode_whole(headers.get("content-encoding", ""), body, limits.BODY_BYTES)
            except Refusal:
                raise refusal(
                    Reason.BAD_REQUEST, "The request's body does not decompress as gzip, deflate, br or zstd."
                ) from None
            if plain is None:
                raise _too_large()
            if found := {("body", name) for name in vault.placeholders_in(plain) if name in wanted}:
                self.carried.elsewhere |= found
                self._plain = plain
                session.quotas.hold(self, len(body) + len(plain))

    def head(self, *, http2: bool) -> Head:
        broker, request = self._session.broker, self._client.request
        fields = broker.swap(request.headers.fields, self.carried)
        head = requests.for_upstream(request, fields, http2=http2, has_body=self._client.has_body)
        if self.carried.elsewhere:
            head.data.path = broker.swap_target(head.data.path, self.carried, self.decision)
        if self._plain:
            self._swap_body(head)
        if self._signature:
            self.chunks = self._signature.sign_again(head)
        return head

    @property
    def swaps_messages(self) -> bool:
        return bool(self._session.broker.swappable("websocket", self.decision))

    async def swap_message(self, message: bytes) -> bytes:
        session = self._session
        wanted = session.broker.swappable("websocket", self.decision)
        names = [name for name in session.vault.placeholders_in(message) if name in wanted]
        if first_used := set(names) - set(self.carried.names):
            self._entry.note_secrets(sorted({*self.carried.names, *first_used}))
        self.carried.elsewhere |= {("websocket", name) for name in names}
        await session.refresh(names, self._entry)
        return self._swapped(message, names, "")

    async def _read_body(self) -> bytes:
        client = self._client
        if int(client.request.headers.get("content-length", "0")) > limits.BODY_BYTES:
            raise _too_large()
        if client.has_body:
            client.ask_for_body()
            self.body = await client.read_all(limits.BODY_BYTES, partial(self._session.quotas.hold, self))
            if self.body is None:
                raise _too_large()
        return self.body or b""

    def _swap_body(self, head: Head) -> None:
        headers, names = head.headers, [name for place, name in self.carried.elsewhere if place == "body"]
        plain = self._swapped(self._plain, names, headers.get("content-type", ""))
        coding = coding_named(headers.get("content-encoding", ""))
        self.body = coding.encode(plain, last=True) if coding else plain
        drop_checksums(headers)
        if "content-length" in headers:
            headers["content-length"] = str(len(self.body))

    def _swapped(self, content: bytes, names: list[str], content_type: str) -> bytes:
        escape = escapes.for_content(content_type, content)
        try:
            for name in names:
                content = self._session.vault.swap(name, content, escape)
        except SecretError as error:
            raise refusal(Reason.LIMIT_REACHED, f"{error}.") from None
        return content


def _too_large() -> Refusal:
    limit = limits.BODY_BYTES // limits.MIB
    return refusal(
        Reason.LIMIT_REACHED, f"A body that has to be searched or signed may have at most {limit} MiB."
    )
