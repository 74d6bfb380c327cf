"""Swaps outside headers."""

import gzip
import json
from urllib.parse import parse_qs, unquote

import pytest
import trio
from wsproto import events

from keyless_gateway import limits
from tests.gateway.http.test_websocket import connect
from tests.support.bench import gateway
from tests.support.pki import HOST

AWKWARD = 'made/up+key "with" &\\ é=<more>'


def opted(*places):
    return gateway(
        {"secrets": {"TOKEN": {"to": HOST, "in": places}}, "allow": "open.example.test"}, key=AWKWARD
    )


async def test_path_and_query_are_escaped_and_logged_as_sent():
    async with opted("path", "query") as bench:
        await bench.get(target := f"/bot{bench.placeholder}/x?a=1&k={bench.placeholder}")
        path, query = bench.requests[0].target.split("?")
        assert (unquote(path.split("/")[1]), parse_qs(query)) == (
            f"bot{AWKWARD}",
            {"a": ["1"], "k": [AWKWARD]},
        )
        row = await bench.row()
        assert (row["path"], row["secrets"]) == (target, ["TOKEN"])
        assert (await bench.get(target, host="open.example.test")).reason == "secret_misdirected"


@pytest.mark.parametrize("place", ["header", "path", "query", "body"])
async def test_only_the_named_place_is_swapped(place):
    async with opted(place) as bench:
        text = bench.placeholder
        await bench.get(f"/{text}?{text}", method="POST", body=text.encode(), headers={"x-other": text})
        (request,) = bench.requests
        parts = dict(
            zip(("path", "query", "body"), (*request.target.split("?"), request.body.decode()), strict=True)
        )
        assert {name for name, part in parts.items() if text not in part} == {place} - {"header"}
        assert request.headers["x-other"] == text


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("content_type", "template", "read"),
    [
        ("application/json", '{"k": "%s"}', lambda body: json.loads(body)["k"]),
        ("application/x-www-form-urlencoded", '{"k": "%s"}', lambda body: json.loads(body)["k"]),
        ("application/x-www-form-urlencoded", "a=1&k=%s", lambda body: parse_qs(body.decode())["k"][0]),
        ("text/plain", "%s", bytes.decode),
    ],
)
async def test_a_body_is_escaped_for_its_kind(content_type, template, read, compressed):
    async with opted("body") as bench:
        body = (template % bench.placeholder).encode()
        headers = {
            "Content-Type": content_type,
            "Content-MD5": "old",
            **({"Content-Encoding": "gzip"} if compressed else {}),
        }
        await bench.get(method="POST", headers=headers, body=gzip.compress(body) if compressed else body)
        (request,) = bench.requests
        assert (
            read(gzip.decompress(request.body) if compressed else request.body),
            "content-md5" in request.headers,
        ) == (AWKWARD, False)
        assert (await bench.row())["secrets"] == ["TOKEN"]


async def test_a_body_for_another_host_or_with_no_placeholder_is_untouched():
    async with opted("body") as bench:
        await bench.get(host="open.example.test", method="POST", body=bench.placeholder.encode())
        await bench.get(
            method="POST", headers={"Content-Encoding": "gzip"}, body=(packed := gzip.compress(b"plain"))
        )
        assert [request.body for request in bench.requests] == [bench.placeholder.encode(), packed]
        assert [row["secrets"] for row in await bench.rows(2)] == [[], []]


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Length": limits.BODY_BYTES + 1}, b"x"),
        ({"Content-Encoding": "gzip"}, gzip.compress(bytes(limits.BODY_BYTES + 1))),
    ],
    ids=["stated", "bomb"],
)
async def test_a_body_over_the_limit_is_refused_before_it_is_read(headers, body):
    async with opted("body") as bench:
        assert ((await bench.get(method="POST", headers=headers, body=body)).status, bench.dials) == (413, [])


async def test_bodies_held_at_once_are_limited_and_let_go(monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", 1000)
    async with opted("body") as bench:
        stalled = await bench.http1()
        await stalled.send(
            f"POST / HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 900\r\n\r\n".encode() + bytes(800)
        )
        while not bench.session.quotas._held:
            await trio.lowlevel.checkpoint()
        assert (await bench.get(method="POST", body=bytes(800))).status == 429
        await stalled.send(bytes(100))
        assert [
            (await stalled.response()).status,
            (await bench.get(method="POST", body=bytes(800))).status,
        ] == [200, 200]


@pytest.mark.parametrize("deflate", [False, True])
async def test_a_websocket_message_is_swapped_across_fragments_after_it_is_recorded(deflate):
    async def talk(server):
        assert isinstance(await server.next(), events.Ping)
        heard.append((await server.next()).data)
        heard.append('"event":"secrets"' in bench.session.log.path.read_text())
        await server.send(events.TextMessage(heard[0]))

    heard = []
    async with opted("websocket") as bench:
        client = await connect(bench, talk, deflate=deflate)
        text = json.dumps({"token": bench.placeholder})
        await client.send(
            events.TextMessage(text[:20], message_finished=False),
            events.Ping(),
            events.TextMessage(text[20:]),
        )
        assert (await client.next()).data == text
        assert (json.loads(heard[0]), heard[1], (await bench.row())["secrets"]) == (
            {"token": AWKWARD},
            True,
            ["TOKEN"],
        )


@pytest.mark.parametrize(
    "content_type", ["application/xml", "application/json", "application/x-www-form-urlencoded"]
)
async def test_an_echo_of_a_body_is_scrubbed(content_type):
    async def echo(peer):
        await peer.respond((await peer.next_request()).body, {"Content-Type": content_type})

    async with opted("body") as bench:
        bench.handler, body = echo, f"<k>{bench.placeholder}</k>".encode()
        assert (
            await bench.get(method="POST", headers={"Content-Type": content_type}, body=body)
        ).body == body
        assert (await bench.row())["scrubbed"] == 1
