"""The gateway as an explicit proxy. It confines nothing: only what is sent to it is judged."""

import base64
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from keyless_gateway import limits
from keyless_gateway.connection import Connection, serve_http
from keyless_gateway.errors import Refusal, refusal
from keyless_gateway.http.refusals import refusal_bytes
from keyless_gateway.server import guarded
from keyless_gateway.session import Session
from keyless_gateway.streams import ByteStream, Prefixed, receive_head
from keyless_policies.hosts import parse_authority
from keyless_policies.reasons import Reason

_CREDENTIALS = re.compile(
    rb"^proxy-authorization:[ \t]*basic +([A-Za-z0-9+/]+)", re.IGNORECASE | re.MULTILINE
)
_CONNECT = re.compile(rb"CONNECT (\S+) HTTP/1\.[01]\r?\n")
_RETRY_SECONDS = 0.05


async def serve_proxy(accept: Callable[[], Awaitable[ByteStream]], session: Session, token: str) -> None:
    """Runs until cancelled."""
    slots = trio.CapacityLimiter(limits.CONNECTIONS)
    async with session.serving() as nursery:
        while True:
            try:
                stream = await accept()
            except OSError:  # out of descriptors: the connection waits in the backlog
                await trio.sleep(_RETRY_SECONDS)
            else:
                nursery.start_soon(
                    guarded, partial(_serve, session, stream, token), session, stream, "", None, slots
                )


def read_request(head: bytes, token: str) -> tuple[str, int] | None:
    """Where a CONNECT leads, or None for another request."""
    given = b""
    with suppress(ValueError):
        given = base64.b64decode(match[1] + b"==") if (match := _CREDENTIALS.search(head)) else b""
    if not secrets.compare_digest(given.partition(b":")[2], token.encode()):
        raise refusal(Reason.PROXY_TOKEN, "This proxy needs the token that `keyless gateway` printed.")
    if not (connect := _CONNECT.match(head)):
        return None
    try:
        host, port = parse_authority(connect[1].decode())
    except ValueError:
        raise refusal(Reason.BAD_REQUEST, "CONNECT takes a host and a port.") from None
    return host, port or 443


async def _serve(session: Session, stream: ByteStream, token: str) -> None:
    with trio.move_on_after(limits.HANDSHAKE_SECONDS) as waiting:
        head, rest = await receive_head(stream)
    if waiting.cancelled_caught:
        return None
    try:
        destination = read_request(head, token)
    except Refusal as refused:
        # Git and others first ask without credentials, to learn which kind is wanted.
        if _CREDENTIALS.search(head):
            session.record("http", "", None, refused.decision, refused.decision.reason.status)
        return await stream.send(refusal_bytes(refused.decision))
    if destination is None:
        return await serve_http(session, stream, head + rest, None)
    # A refused host gets its tunnel too, so that the client can read why.
    await stream.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
    await Connection(session, Prefixed(rest, stream), *destination).serve()
