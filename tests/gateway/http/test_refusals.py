"""Requests and responses that are over a limit or cannot be read, each with the words that it gets."""

import gzip

import pytest
from mitmproxy.http import Request
from mitmproxy.proxy.commands import CloseConnection
from mitmproxy.proxy.layers import http
from wsproto.utilities import generate_accept_token

from keyless_gateway import limits
from keyless_gateway.layers.base import new_context
from keyless_gateway.layers.http1 import Http1Client
from tests.gateway.http.test_http2 import GRPC, framed
from tests.gateway.scrub.test_responses import reply
from tests.support.bench import BOUND, gateway
from tests.support.pki import HOST, KEY

OVERRIDES = {"x-http-method": "PUT", "x-method-override": "DELETE"}


@pytest.mark.parametrize(
    ("method", "path", "headers", "words"),
    [
        ("CONNECT", f"{HOST}:443", {}, "not a proxy"),
        ("GET", "/" + "a" * limits.PATH_BYTES, {}, "path is over the limit"),
        ("POST", "/", OVERRIDES, "disagree"),
    ],
    ids=range(3),
)
async def test_a_request_that_cannot_be_judged_is_refused(method, path, headers, words):
    async with gateway() as bench:
        assert (words in (await bench.get(path, headers, method=method)).error, bench.dials) == (True, [])


async def test_a_length_that_servers_could_read_differently_is_refused():
    async with gateway() as bench:
        response = await (await bench.http2()).request("POST", "/", {"content-length": "01"}, b"a")
        assert ("one plain number" in response.error, bench.dials) == (True, [])


def test_a_body_longer_than_announced_closes_the_connection():
    layer, request = Http1Client(new_context()), Request.make("POST", f"https://{HOST}/", b"a")
    list(layer.send(http.RequestHeaders(1, request, False)))
    assert [type(command) for command in layer.send(http.RequestData(1, b"ab"))] == [CloseConnection]


async def test_a_deny_rule_is_named_before_a_misdirected_secret():
    async with gateway({**BOUND, "deny": "bad.example.test"}) as bench:
        assert (await bench.get(headers=bench.bearer, host="bad.example.test")).reason == "denied_by_rule"


async def test_a_client_that_hangs_up_on_a_refused_host_is_recorded():
    async with gateway() as bench:
        await bench.dial("other.example.test", 5432).aclose()
        assert (await bench.row())["reason"] == "not_allowed"


async def test_a_body_to_search_is_bounded_with_no_length_and_must_be_whole():
    async with gateway({"secrets": {"TOKEN": {"to": HOST, "in": "body"}}}) as bench:
        client, size = await bench.http1(), limits.BODY_BYTES + 1
        head = f"POST / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n{size:x}\r\n"
        await client.send(head.encode() + bytes(size) + b"\r\n0\r\n\r\n")
        assert (await client.response()).reason == "limit_reached"
        cut = await bench.get("/", {"content-encoding": "gzip"}, method="POST", body=gzip.compress(b"a")[:-4])
        assert (cut.status >= 400, bench.requests) == (True, [])


@pytest.mark.parametrize(
    ("coding", "message", "words"),
    [
        ("identity", framed(gzip.compress(KEY.encode()), 1), "no header says how"),
        ("gzip", framed(gzip.compress(KEY.encode())[:-4], 1), "cut short"),
        ("gzip", framed(gzip.compress(bytes(limits.MESSAGE_BYTES + 1)), 1), "over the limit"),
        ("gzip", b"\1\xff\xff\xff\xff", "over the limit"),
    ],
    ids=range(4),
)
async def test_a_grpc_message_that_cannot_be_read_is_not_passed_on(coding, message, words):
    async def upstream(peer):
        await peer.next_request()
        await peer.respond(message, {**GRPC, "grpc-encoding": coding})

    async with gateway() as bench:
        bench.handler = upstream
        response = await (await bench.http2()).request("POST", "/", GRPC, framed(b""))
        assert (response.body, words in (await bench.row())["error"]) == (b"", True)


async def test_an_unknown_websocket_extension_is_not_passed_on():
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    accepted = {
        **upgrade,
        "Sec-WebSocket-Accept": generate_accept_token(b"").decode(),
        "Sec-WebSocket-Extensions": "rot13",
    }
    async with gateway() as bench:
        bench.replies_with(
            reply(b"", *map(": ".join, accepted.items()), status="101 OK").replace(b"Content-Length", b"X")
        )
        assert "other than permessage-deflate" in (await bench.get(headers=upgrade)).error
