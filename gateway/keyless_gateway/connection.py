"""One connection from a sandbox: finds out what it speaks, and serves it if that is HTTP."""

import re
import ssl
from dataclasses import replace

import trio

from keyless_gateway import limits
from keyless_gateway.admission.advice import advised
from keyless_gateway.admission.facts import Facts
from keyless_gateway.admission.verdict import admit
from keyless_gateway.errors import Broken, Refusal, refusal
from keyless_gateway.http.channel import Channel
from keyless_gateway.http.exchange import Exchange
from keyless_gateway.http.peer import Peer
from keyless_gateway.http.refusals import refusal_bytes
from keyless_gateway.http.requests import Destination, from_proxy_form
from keyless_gateway.http.upstreams import Upstreams
from keyless_gateway.layers.base import new_context
from keyless_gateway.layers.http1 import Http1Server
from keyless_gateway.layers.http2 import Http2Server
from keyless_gateway.session import Session
from keyless_gateway.streams import ByteStream, Prefixed
from keyless_gateway.tls import TLS_HANDSHAKE, TlsStream, read_hello
from keyless_gateway.tunnel import Tunnel
from keyless_policies.decide import Decision, Request
from keyless_policies.hosts import WEB_PORTS, canonical_host
from keyless_policies.reasons import Reason

_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_REQUEST_START = re.compile(rb"[\r\n]*[A-Za-z_-]{1,32} \S")
_COULD_START_REQUEST = re.compile(rb"[\r\n]{0,8}(?:[A-Za-z_-]{1,32} ?)?")


class _NotHttp(Exception):
    """Someone is to be asked whether it may pass unread."""

    def __init__(self, received: bytes) -> None:
        self.received = received


class Connection:
    def __init__(self, session: Session, stream: ByteStream, host: str, port: int) -> None:
        self._session = session
        self._stream = stream
        self._destination = Destination(host, port)

    async def serve(self) -> None:
        host, port = self._destination.host, self._destination.port
        judge = self._session.snapshot.judge
        if decision := judge.decide_tunnel(host, port) or (
            judge.policy.ask and judge.if_answered.decide_tunnel(host, port)
        ):
            request = Request(host, port, "", "", decision.protocol == "tls")
            return await Tunnel(self._session, self._stream, request).run()
        try:
            received = await self._first_bytes()
            if received and received[0] == TLS_HANDSHAKE:
                await self._accept_tls(received)
                received = await self._first_bytes()
            if received:
                received = await self._request_start(received)
                await serve_http(self._session, self._stream, received, self._destination)
        except _NotHttp as other:
            stream = Prefixed(other.received, self._stream)
            await Tunnel(self._session, stream, Request(host, port, "", "", False)).run()
        except Refusal as refused:
            where = self._destination
            self._session.record("tls" if where.tls else "tcp", where.host, where.port, refused.decision)

    async def _first_bytes(self) -> bytes:
        """Web connections are opened ahead of need. Elsewhere, silence means the server speaks first."""
        where = self._destination
        verdict = self._session.snapshot.judge.decide_host(where.host, where.port)
        patient = where.tls or (verdict.allowed and where.port in WEB_PORTS)
        with trio.move_on_after(float("inf") if patient else limits.SILENT_CLIENT_SECONDS) as waiting:
            try:
                if data := await self._stream.receive():
                    return data
            except Broken:
                pass
        if waiting.cancelled_caught:
            raise self._not_http(b"")
        if not verdict.allowed:
            raise Refusal(verdict)
        return b""

    async def _request_start(self, received: bytes) -> bytes:
        with trio.move_on_after(limits.SILENT_CLIENT_SECONDS):
            while _COULD_START_REQUEST.fullmatch(received) or _HTTP2_PREFACE[:-1].startswith(received):
                if not (data := await self._stream.receive()):
                    break
                received += data
        if not _REQUEST_START.match(received):
            raise self._not_http(received)
        return received

    def _not_http(self, received: bytes) -> Exception:
        where, snapshot = self._destination, self._session.snapshot
        request = Request(where.host, where.port, "", "", where.tls)
        if isinstance(verdict := admit(snapshot, request, Facts()), Refusal):
            return Refusal(advised(snapshot, request, Facts(), verdict.decision))
        if verdict.question and not where.tls:
            return _NotHttp(received)
        return refusal(
            Reason.NOT_HTTP, "The connection was not HTTP, and began before its rule: connect again."
        )

    async def _accept_tls(self, received: bytes) -> None:
        host = self._destination.host
        self._destination = replace(self._destination, tls=True)
        name, received = await read_hello(self._stream, received, host)
        self._destination = replace(self._destination, server_name=name)
        try:
            with trio.fail_after(limits.HANDSHAKE_SECONDS):
                # Issued for the name asked for, so that a mismatch is a refusal the client can read.
                context = self._session.authority.server_context(canonical_host(name or host))
                self._stream = TlsStream(self._stream, context, received=received)
                await self._stream.handshake()
        except (ssl.SSLError, Broken) as error:
            message = (
                f"A client gave up on TLS with {host} ({getattr(error, 'reason', None) or error}). "
                "If it has a trust store of its own, point it at $SSL_CERT_FILE."
            )
            raise refusal(Reason.CLIENT_TLS, message) from None
        except (ValueError, trio.TooSlowError):
            raise refusal(Reason.CLIENT_TLS, f"A client sent no valid TLS handshake for {host}.") from None


async def serve_http(
    session: Session, stream: ByteStream, received: bytes, where: Destination | None
) -> None:
    """With no destination, each request names its own, as it does to a proxy."""
    http2 = received.startswith(_HTTP2_PREFACE)
    pools: dict[Destination, Upstreams] = {}

    def on_request(channel: Channel) -> None:
        destination = where or from_proxy_form(channel.request)
        if destination not in pools:
            for stale in list(pools):  # HTTP/1 has one request at a time
                pools.pop(stale).close()
            pools[destination] = Upstreams(connections, offer_http2=http2)
        exchanges.start_soon(Exchange(session, destination, channel, pools[destination]).run)

    def on_malformed(decision: Decision) -> None:
        host, port = (where.host, where.port) if where else ("", None)
        session.record(
            "http", host, port, decision, None if http2 else decision.status or decision.reason.status
        )
        if not http2:
            client.queue(refusal_bytes(decision))

    client = Peer(stream, (Http2Server if http2 else Http1Server)(new_context()), on_request, on_malformed)
    async with trio.open_nursery() as connections:
        async with trio.open_nursery() as exchanges:
            await client.run(received)
        for pool in pools.values():
            pool.close()
