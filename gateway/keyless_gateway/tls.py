"""TLS over a byte stream."""

import ssl
from contextlib import suppress
from functools import lru_cache

import certifi
import trio
from mitmproxy.proxy.layers.tls import parse_client_hello

from keyless_gateway import limits
from keyless_gateway.errors import Broken, refusal
from keyless_gateway.streams import ByteStream
from keyless_policies.reasons import Reason

TLS_HANDSHAKE = 0x16
_RECORD_BYTES = 16384


@lru_cache(maxsize=16)
def upstream_context(ca_pem: str | None, protocols: tuple[str, ...]) -> ssl.SSLContext:
    # Not create_default_context: with SSLKEYLOGFILE set, that one writes out what decrypts real values.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = False
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(protocols)
    context.load_default_certs()
    if not any(ssl.get_default_verify_paths()[:2]):  # as with python.org's Python on macOS
        context.load_verify_locations(certifi.where())
    if ca_pem:
        context.load_verify_locations(cadata=ca_pem)
    return context


def explain(error: ssl.SSLError) -> str:
    """In TLS 1.3, a server says that it lacks a client's certificate only after the handshake."""
    reason = str(error.reason)
    if not reason.endswith(("CERTIFICATE_REQUIRED", "ALERT_HANDSHAKE_FAILURE", "ALERT_BAD_CERTIFICATE")):
        return reason
    wants = "wants" if reason.endswith("REQUIRED") else "may want"
    return (
        f"it {wants} a client certificate ({reason}), which cannot pass through the gateway's own TLS. "
        "To let the client show its own, give the host a rule with `protocol: tls`"
    )


async def read_hello(stream: ByteStream, received: bytes, host: str) -> tuple[str | None, bytes]:
    """The server name that a client asks for, and all the bytes read so far."""
    with trio.move_on_after(limits.HANDSHAKE_SECONDS), suppress(ValueError, Broken):
        while not received or received[0] == TLS_HANDSHAKE:
            if received and (hello := parse_client_hello(received)):
                return hello.sni, received
            if len(received) > limits.HEAD_BYTES or not (data := await stream.receive()):
                break
            received += data
    raise refusal(Reason.CLIENT_TLS, f"A client sent no valid TLS handshake for {host}.")


class TlsStream:
    """Unlike trio's SSLStream, this decrypts all the records of one read in one step."""

    def __init__(
        self,
        inner: ByteStream,
        context: ssl.SSLContext,
        *,
        server_name: str | None = None,
        received: bytes = b"",
    ) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._incoming.write(received)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._ended = False

    @property
    def protocol(self) -> str | None:
        return self._tls.selected_alpn_protocol()

    async def handshake(self) -> None:
        """Raises ssl.SSLError or Broken."""
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self._inner.receive()):
                    raise Broken("the connection closed during the TLS handshake") from None
                self._incoming.write(data)
            else:
                return await self._flush()

    async def receive(self) -> bytes:
        while not (plain := self._decrypt()) and not self._ended:
            data = await self._inner.receive()
            # Many peers close without close_notify. HTTP's own framing shows whether that cut anything.
            self._ended = not data
            self._incoming.write(data)
        return plain

    async def send(self, data: bytes) -> None:
        try:
            self._tls.write(data)
        except ssl.SSLError as error:
            raise Broken("the TLS connection failed") from error
        await self._flush()

    async def send_eof(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await self._inner.send_eof()

    def close(self, *, reset: bool = False) -> None:
        self._inner.close(reset=reset)

    def _decrypt(self) -> bytes:
        records = []
        try:
            while self._incoming.pending and not self._ended:
                records.append(record := self._tls.read(_RECORD_BYTES))
                self._ended = not record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._ended = True
        except ssl.SSLError as error:
            raise Broken(f"the TLS connection failed: {explain(error)}") from error
        return b"".join(records)

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._inner.send(self._outgoing.read())
