"""Reads the whole of a response that may issue tokens, before any of it goes to the sandbox."""

from collections.abc import Callable, Collection

from mitmproxy.http import Response

from keyless_gateway import limits
from keyless_gateway.http.channel import Channel
from keyless_gateway.scrub.codings import decode_whole
from keyless_gateway.scrub.response import drop_checksums
from keyless_gateway.secrets.capture import Capture, unreadable
from keyless_gateway.session import Session
from keyless_policies.decide import Decision, Request
from keyless_policies.model import IssuedSource


def capture_for(
    session: Session, request: Request, decision: Decision, carried: Collection[str]
) -> Capture | None:
    """None unless the request goes to where a secret captures, and is more than a plain fetch."""
    owners: dict[str, str] = {}  # by field
    for parent in (*decision.secrets, *decision.unsure_secrets):
        tokens = session.judge.policy.secrets.get(f"{parent}.tokens")
        asks = request.method not in ("GET", "HEAD") or parent in carried or f"{parent}.tokens" in carried
        if tokens and isinstance(tokens.source, IssuedSource) and asks:
            for name in tokens.source.fields:
                if name not in owners or parent in carried:
                    owners[name] = tokens.name
    return Capture(owners, lambda name, token: session.vault.capture(owners[name], token)) if owners else None


async def captured_body(
    capture: Capture, upstream: Channel, response: Response, hold: Callable[[int], None]
) -> bytes:
    """The response's head is changed to match."""
    headers = response.headers
    if response.status_code in (101, 206):
        raise unreadable("it is not a whole document")
    body = await upstream.read_all(limits.TOKEN_RESPONSE_BYTES, hold)
    if body is not None:
        body = decode_whole(headers.pop("content-encoding", ""), body, limits.TOKEN_RESPONSE_BYTES)
    if body is None:
        raise unreadable(f"it is over the limit of {limits.TOKEN_RESPONSE_BYTES // limits.MIB} MiB")
    headers.fields = tuple(
        (name, capture.in_pairs(value) if name.lower() == b"location" else value)
        for name, value in headers.fields
    )
    body = (
        b"" if response.status_code // 100 == 3 else capture.in_body(body)
    )  # a redirect's page repeats its URL
    if upstream.has_body:
        drop_checksums(headers)
        headers.pop("transfer-encoding", None)
        headers["content-length"] = str(len(body))
    return body
