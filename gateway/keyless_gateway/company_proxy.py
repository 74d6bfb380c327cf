"""Asks a company's proxy for a tunnel."""

import re

from keyless_gateway.errors import Refusal, refusal
from keyless_gateway.streams import ByteStream, Prefixed, receive_head
from keyless_policies.hosts import format_host
from keyless_policies.proxies import Proxy
from keyless_policies.reasons import Reason

_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")


async def tunnel(stream: ByteStream, proxy: Proxy, host: str, port: int) -> ByteStream:
    target = f"{format_host(host)}:{port}"
    authorization = b"Proxy-Authorization: Basic %b\r\n" % proxy.credentials if proxy.credentials else b""
    await stream.send(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n".encode() + authorization + b"\r\n")
    head, rest = await receive_head(stream)
    status = int(match[1]) if (match := _STATUS.match(head)) else 0
    if status // 100 != 2:
        raise refused_by(proxy, status)
    return Prefixed(rest, stream) if rest else stream


def refused_by(proxy: Proxy, status: int) -> Refusal:
    """Its own words are left out, as they may repeat its password."""
    why = (
        "wants other credentials"
        if status == 407
        else f"answered {status or 'with something other than HTTP'}"
    )
    return refusal(Reason.UPSTREAM_FAILED, f"The proxy {proxy.host}:{proxy.port} {why}.")
