"""Checks that a request means one thing only, and gives it the form that its upstream speaks."""

import re
from dataclasses import dataclass

from mitmproxy.http import Headers, Request

from keyless_gateway import limits
from keyless_gateway.admission.heads import Fields
from keyless_gateway.errors import refusal
from keyless_gateway.layers.messages import new_request
from keyless_policies.decide import Request as Judged
from keyless_policies.hosts import LOCALHOST, is_localhost, parse_authority
from keyless_policies.proxies import Proxy
from keyless_policies.reasons import Reason

_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_TARGET = re.compile(rb"/[^\x00-\x20\x7f]*|\*")
_LINE_BREAK = re.compile(rb"[\x00\r\n]")
_LENGTH = re.compile(rb"0|[1-9][0-9]{0,18}")
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")


@dataclass(frozen=True)
class Destination:
    """Where a connection was made to, whatever its requests claim."""

    host: str
    port: int
    tls: bool = False
    server_name: str | None = None


def from_proxy_form(request: Request) -> Destination:
    """Where a request to a proxy is going. It is changed into what that host would be sent."""
    for name in ("proxy-authorization", "proxy-connection"):
        request.headers.pop(name, None)
    authority, request.data.authority = request.data.authority, b""
    try:
        host, port = parse_authority(authority.decode())
    except ValueError:
        host, port = "", None
    return Destination(host, port or 80)


def to_proxy_form(head: Request, request: Judged, proxy: Proxy) -> None:
    head.data.scheme, head.data.authority = b"http", request.url.split("/")[2].encode()
    head.headers.pop("proxy-authorization", None)
    if proxy.credentials:
        head.headers["Proxy-Authorization"] = b"Basic " + proxy.credentials


def check_request(request: Request, destination: Destination) -> None:
    data = request.data
    if data.method.upper() == b"CONNECT":
        raise refusal(Reason.BAD_REQUEST, "The gateway is not a proxy: connect to the host directly.")
    if not _TOKEN.fullmatch(data.method) or not _TARGET.fullmatch(data.path):
        raise refusal(Reason.BAD_REQUEST, "The request's method or path has a character that HTTP forbids.")
    if len(data.path.partition(b"?")[0]) > limits.PATH_BYTES:
        raise refusal(
            Reason.LIMIT_REACHED, f"The path is over the limit of {limits.PATH_BYTES} bytes.", status=414
        )
    check_fields(data.headers.fields)
    lengths = _values(request, b"content-length")
    if len(lengths) > 1 or not all(map(_LENGTH.fullmatch, lengths)):
        raise refusal(Reason.BAD_REQUEST, "The request's Content-Length is not one plain number.")
    _check_names(request, destination)


def check_fields(fields: Fields) -> None:
    for name, value in fields:
        if not _TOKEN.fullmatch(name) or _LINE_BREAK.search(value):
            raise refusal(
                Reason.BAD_REQUEST, "A header has a line break or another character that HTTP forbids."
            )


def overrides_of(request: Request) -> tuple[str, ...]:
    """The method that a header asks the server to act on in place of the request's own, if any."""
    fields = request.headers.fields
    methods = {value.upper() for name, value in fields if name.lower() in _METHOD_OVERRIDES}
    if len(methods := methods - {request.data.method.upper()}) > 1:
        raise refusal(Reason.BAD_REQUEST, "The request has method override headers that disagree.")
    return tuple(method.decode("latin-1") for method in methods if method)


def wants_websocket(request: Request) -> bool:
    """A server would ignore the header on any other request, and act on its body."""
    headers = request.headers
    return (
        headers.get("upgrade", "").lower() == "websocket"
        and request.is_http11
        and request.data.method == b"GET"
        and headers.get("content-length", "0") == "0"
        and "transfer-encoding" not in headers
    )


def for_upstream(request: Request, fields: Fields, *, http2: bool, has_body: bool) -> Request:
    """A copy of the request with these headers. Its own stay as the sandbox sent them."""
    data = request.data
    headers, authority, version = Headers(fields), data.authority, data.http_version
    # We answer Expect ourselves. A server that saw it might take an unwanted body for the next request.
    headers.pop("expect", None)
    if "upgrade" in headers and not wants_websocket(request):
        for name in ("upgrade", "http2-settings", "connection"):
            headers.pop(name, None)
    if request.is_http2 and not http2:
        if "host" not in headers:
            headers.insert(0, "Host", authority)
        if len(cookies := headers.get_all("cookie")) > 1:
            headers["cookie"] = "; ".join(cookies)
        if has_body and "content-length" not in headers:
            headers["transfer-encoding"] = "chunked"
        authority, version = b"", b"HTTP/1.1"
    return new_request(data.host, data.port, data.method, data.scheme, authority, data.path, version, headers)


def _values(request: Request, header: bytes) -> list[bytes]:
    return [value for name, value in request.headers.fields if name.lower() == header]


def _check_names(request: Request, destination: Destination) -> None:
    """A server picks the site by any of these, so each must name the host that was judged."""
    hosts = _values(request, b"host")
    if len(hosts) > 1:
        raise refusal(Reason.HOST_MISMATCH, "The request has more than one Host header.")
    claims = [claim.decode(errors="replace") for claim in (*hosts, *filter(None, [request.data.authority]))]
    if not claims:
        raise refusal(Reason.HOST_MISMATCH, "The request names no host: send a Host header.")
    for claim in (*claims, *filter(None, [destination.server_name])):
        try:
            host, port = parse_authority(claim)
        except ValueError:
            host, port = "", None
        # Some servers read only ASCII, and would not see the name that we do.
        if (
            not host
            or (host != destination.host and not (destination.host == LOCALHOST and is_localhost(host)))
            or port not in (None, destination.port)
            or not claim.isascii()
        ):
            message = (
                f"The connection is to {destination.host}:{destination.port}, but it names {claim[:255]!r}."
            )
            raise refusal(Reason.HOST_MISMATCH, message)
    if request.data.scheme not in (b"", b"https" if destination.tls else b"http"):
        raise refusal(Reason.HOST_MISMATCH, "The request's scheme is not that of its connection.")
