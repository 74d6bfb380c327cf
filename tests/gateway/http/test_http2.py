import gc
import gzip
import struct

import pytest
import trio
from hyperframe.frame import GoAwayFrame

from keyless_gateway import limits
from keyless_gateway.http.peer import Peer
from keyless_gateway.layers.http2 import Http2Client, Http2Server
from tests.support.bench import gateway
from tests.support.pki import KEY

GRPC = {"content-type": "application/grpc"}


def framed(payload, flags=0):
    return struct.pack("!BI", flags, len(payload)) + payload


def live(kind):
    gc.collect()
    return [each for each in gc.get_objects() if type(each) is kind]


@pytest.mark.parametrize("upstream_http2", [True, False])
async def test_requests_share_one_upstream_connection(upstream_http2):
    async with gateway() as bench:
        if upstream_http2:
            bench.upstream_speaks_http2()
        client = await bench.http2()
        for _ in range(5):
            response = await client.request("POST", "/", bench.bearer, b"body")
            assert (response.status, response.body) == (200, b"ok")
        assert {(r.headers["authorization"], r.body) for r in bench.requests} == {(f"Bearer {KEY}", b"body")}
        assert len(bench.dials) == 1
        assert (":method" in bench.requests[0].headers) == upstream_http2


@pytest.mark.parametrize("upstream_http2", [True, False])
async def test_concurrent_streams_are_all_answered_and_nothing_piles_up(upstream_http2):
    async with gateway() as bench:
        if upstream_http2:
            bench.upstream_speaks_http2()
        before = {*live(Peer), *live(Http2Client), *live(Http2Server)}
        client = await bench.http2()
        for _ in range(3):
            streams = [client.start() for _ in range(40)]
            assert [(await client.finished(each)).body for each in streams] == [b"ok"] * 40
        await bench.rows(120)
        assert (
            sum(not peer.closing for peer in set(live(Peer)) - before)
            <= limits.IDLE_UPSTREAMS_PER_CONNECTION + 1
        )
        for layer in {*live(Http2Client), *live(Http2Server)} - before:
            assert not layer.streams
            assert not getattr(layer, "our_stream_id", None)


async def test_a_body_of_unknown_length_cannot_become_a_second_http1_request():
    smuggled = b"DELETE /everything HTTP/1.1\r\nHost: api.example.test\r\n\r\n"
    async with gateway() as bench:
        await (await bench.http2()).request("POST", "/", body=smuggled)
        assert [(request.method, request.body) for request in bench.requests] == [("POST", smuggled)]


@pytest.mark.parametrize("ending", ["headers", "trailers"])
async def test_a_short_body_cannot_swallow_the_next_request_and_its_key(ending):
    async def upstream(peer):
        await peer.until(b"\r\n\r\n")
        await peer.respond()
        await peer.until_closed()

    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http2()
        stream = client.start("POST", "/", {"content-length": "500"}, end=ending == "headers")
        if ending == "trailers":
            client.h2.send_data(stream, b"short")
            client.h2.send_headers(stream, [("x", "y")], end_stream=True)
        await client.finished(stream)
        if not client.closed:
            await client.request(headers=bench.bearer)
        assert not any(b"POST" in peer.received and KEY.encode() in peer.received for peer in bench.upstreams)


@pytest.mark.parametrize(
    "lie",
    [
        {":path": "/ HTTP/1.1"},
        {":method": "GET /admin"},
        {":path": "https://other.example.test/"},
        {"x": "a\r\nHost: other"},
        {"content-length": "+0"},
    ],
)
async def test_fields_that_would_change_meaning_in_http1_are_refused(lie):
    async with gateway() as bench:
        await (await bench.http2()).request(headers=lie)
        assert ((await bench.row())["reason"], bench.dials) == ("bad_request", [])


async def test_a_two_way_stream_with_trailers_survives_and_no_message_is_held_back():
    async def upstream(peer):
        request = await peer.next_head()
        await peer.pump(lambda: request.body)
        await peer.respond(request, framed(b"ends-like-ghp_"), GRPC, end=False)
        await peer.finished(request.stream_id)
        bench.requests.append(request)
        await peer.send_body(request.stream_id, framed(KEY.encode()), end=False)
        peer.h2.send_headers(request.stream_id, [("grpc-status", "0"), ("echo", KEY)], end_stream=True)
        await peer.pump(lambda: False)

    async with gateway() as bench:
        bench.upstream_speaks_http2()
        bench.handler = upstream
        client = await bench.http2()
        stream = client.start("POST", "/Chat", {**GRPC, "te": "trailers", **bench.bearer}, end=False)
        await client.send_body(stream, framed(b"one"), end=False)
        await client.pump(lambda: client.messages[stream].body == framed(b"ends-like-ghp_"))
        client.h2.send_headers(stream, [("sum", "1")], end_stream=True)
        response = await client.finished(stream)
        assert response.body == framed(b"ends-like-ghp_") + framed(bench.placeholder.encode())
        assert response.trailers == {"grpc-status": "0", "echo": bench.placeholder}
        assert bench.requests[0].trailers == {"sum": "1"}


async def test_a_compressed_grpc_message_is_scrubbed():
    async def upstream(peer):
        body = framed(gzip.compress(KEY.encode() * 3), flags=1)
        await peer.respond(await peer.next_request(), body, {**GRPC, "grpc-encoding": "gzip"})
        await peer.pump(lambda: False)

    async with gateway() as bench:
        bench.upstream_speaks_http2()
        bench.handler = upstream
        assert (await (await bench.http2()).request()).body == framed(bench.placeholder.encode() * 3)


async def test_a_stalled_stream_stops_its_upstream_and_no_other_stream():
    async def upstream(peer):
        nonlocal sent
        endless = await peer.next_request()
        await peer.respond(endless, b"", end=False)
        while not peer.unanswered and sent < 20 * limits.MIB:
            room = min(peer.h2.local_flow_control_window(endless.stream_id), 16384)
            await peer.send_body(endless.stream_id, bytes(room), end=False)
            sent += room
            if not room:
                with trio.move_on_after(0.3) as waiting:
                    await peer.pump(lambda: peer.h2.local_flow_control_window(endless.stream_id))
                if waiting.cancelled_caught:
                    break
        stopped.set()
        await bench.answer_all(peer)

    sent, stopped = 0, trio.Event()
    async with gateway() as bench:
        bench.upstream_speaks_http2()
        bench.handler = upstream
        client = await bench.http2()
        client.stalled.add(client.start())
        await client.flush()
        await stopped.wait()
        assert limits.STREAM_WINDOW_BYTES <= sent <= 4 * limits.STREAM_WINDOW_BYTES
        assert (await client.request()).body == b"ok"


async def test_a_graceful_goaway_lets_a_reply_finish_and_moves_new_requests():
    async def upstream(peer):
        bench.handler = bench.answer_all
        request = await peer.next_request()
        await peer.respond(request, b"begun ", end=False)
        await peer.send(GoAwayFrame(last_stream_id=request.stream_id).serialize())
        await peer.send_body(request.stream_id, b"and finished")
        await peer.pump(lambda: False)

    async with gateway() as bench:
        bench.upstream_speaks_http2()
        bench.handler = upstream
        client = await bench.http2()
        response = await client.request()
        assert (response.body, response.complete) == (b"begun and finished", True)
        assert ((await client.request("POST")).body, len(bench.dials)) == (b"ok", 2)


async def test_a_reset_reaches_the_other_side_either_way():
    async def upstream(peer):
        first = await peer.next_request()
        await peer.respond(first, b"part ", end=False)
        peer.h2.reset_stream(first.stream_id, 2)
        second = await peer.next_request()
        await peer.respond(second, b"part ", end=False)
        await peer.pump(lambda: second.stream_id in peer.resets)
        cancelled.set()

    cancelled = trio.Event()
    async with gateway() as bench:
        bench.upstream_speaks_http2()
        bench.handler = upstream
        client = await bench.http2()
        response = await client.request()
        assert not response.complete
        assert client.resets[response.stream_id]
        stream = client.start()
        await client.pump(lambda: client.messages[stream].body)
        client.h2.reset_stream(stream, 8)
        await client.flush()
        await cancelled.wait()


async def test_a_refused_upload_is_answered_at_once_and_its_connection_goes_on():
    async with gateway({"allow": [{"host": "api.example.test", "methods": ["GET"]}]}) as bench:
        client = await bench.http2()
        stream = client.start("PUT", end=False)
        assert (await client.finished(stream)).status == 403
        await client.send_body(stream, bytes(3 * limits.MIB))
        assert (await client.request()).status == 200


async def test_the_number_of_streams_is_capped():
    async with gateway() as bench:
        client = await bench.http2()
        await client.request()
        assert client.h2.remote_settings.max_concurrent_streams == limits.STREAMS_PER_CONNECTION
