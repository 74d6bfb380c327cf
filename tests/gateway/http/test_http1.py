import pytest
import trio

from keyless_gateway import limits
from tests.support.bench import gateway
from tests.support.pki import HOST, KEY

OPEN = "open.example.test"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("port", [80, 443])
async def test_unusual_but_valid_http_is_forwarded_byte_for_byte(port):
    request = (
        b"PROPFIND /a%2fb//./c;d?e=%ZZ&e=\xc3\xa9 HTTP/1.1\r\nhOsT: open.example.test\r\nx-a: 1\r\nX-A: 2\r\n"
        b"X-Latin: \xe9\r\nCookie: a\r\nCookie: b\r\nContent-Length: 3\r\n\r\n\0\xff\n"
    )
    response = b"HTTP/1.1 207 Quite Odd\r\nsEt-CooKie: a\r\nSet-Cookie: b\r\ncontent-length: 2\r\n\r\n\xfe\0"

    async def upstream(peer):
        assert await peer.until(b"\0\xff\n") == request
        await peer.send(response)
        await peer.until_closed()

    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http1(OPEN, port)
        await client.send(request)
        assert await client.until(b"\xfe\0") == response
        row = await bench.row()
        assert (row["sent"], row["received"], row["status"]) == (3, 2, 207)


async def test_both_bodies_stream_at_once():
    async def upstream(peer):
        await peer.until(b"ping-1")
        await peer.send(CHUNKED + b"8\r\npong-1\n\n\r\n")
        await peer.until(b"ping-2")
        await peer.send(b"0\r\n\r\n")
        await peer.until(b"0\r\n\r\n")
        finished.set()

    finished = trio.Event()
    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http1()
        await client.send(f"POST / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
        await client.send(b"6\r\nping-1\r\n")
        await client.until(b"pong-1\n\n")
        await client.send(b"6\r\nping-2\r\n")
        await client.until(b"0\r\n\r\n")
        await client.send(b"0\r\n\r\n")
        await finished.wait()


async def test_pipelined_requests_are_answered_in_order():
    async with gateway({"allow": [{"host": HOST, "paths": ["/yes"]}]}) as bench:
        client = await bench.http1()
        await client.send(
            b"".join(f"GET {p} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode() for p in ["/yes", "/no"] * 20)
        )
        assert [(await client.response()).status for _ in range(40)] == [200, 403] * 20


async def test_early_hints_are_not_taken_for_the_response():
    async def upstream(peer):
        while (request := await peer.next_request()).complete:
            await peer.send(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
            await peer.respond(request.target.encode())

    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http1()
        assert [(await client.request("GET", path)).body for path in ("/1", "/2")] == [b"/1", b"/2"]


async def test_trailers_survive_both_ways():
    async with gateway() as bench:
        bench.replies_with(CHUNKED + b"2\r\nok\r\n0\r\nX-Sum: down\r\n\r\n")
        client = await bench.http1()
        head = f"PUT / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        await client.send(head + b"2\r\nup\r\n0\r\nX-Sum: up\r\n\r\n")
        response = await client.response()
        assert (response.body, response.trailers) == (b"ok", {"x-sum": "down"})
        assert (bench.requests[0].body, bench.requests[0].trailers) == (b"up", {"x-sum": "up"})


async def test_a_chunk_that_is_held_back_whole_does_not_end_the_body():
    async def upstream(peer):
        await peer.next_request()
        await peer.send(CHUNKED + b"6\r\nghp_Zq\r\n")
        await head_arrived.wait()
        await peer.send(b"4\r\nend\n\r\n0\r\n\r\n")

    head_arrived = trio.Event()
    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http1()
        await client.send(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        await client.until(b"\r\n\r\n")
        head_arrived.set()
        assert (await client.until(b"0\r\n\r\n")).endswith(b"\r\n\r\na\r\nghp_Zqend\n\r\n0\r\n\r\n")


@pytest.mark.parametrize(("method", "status"), [("HEAD", "200 OK"), ("GET", "304 Not Modified")])
async def test_a_response_without_a_body_gets_none(method, status):
    async def upstream(peer):
        await peer.next_request()
        await peer.send(
            f"HTTP/1.1 {status}\r\nTransfer-Encoding: chunked\r\nContent-Encoding: gzip\r\n\r\n".encode()
        )
        await bench.answer_all(peer)

    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http1()
        assert (await client.request(method)).complete
        assert (await client.request()).body == b"ok"


async def test_a_refused_upload_is_answered_before_its_body_is_sent():
    async with gateway() as bench:
        response = await bench.get("/", {"Content-Length": 10**10}, host="other.example.test", method="PUT")
        assert (response.status, response.complete) == (403, True)


async def test_a_client_that_sends_its_whole_upload_first_still_reads_the_refusal():
    async with gateway() as bench:
        assert (
            await bench.get(host="other.example.test", method="PUT", body=bytes(30_000_000))
        ).status == 403


async def test_expect_is_answered_here_and_not_passed_on():
    async with gateway() as bench:
        client = await bench.http1()
        await client.send(
            f"PUT / HTTP/1.1\r\nHost: {HOST}\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n".encode()
        )
        await client.until(b"100 Continue\r\n\r\n")
        await client.send(b"up")
        assert (await client.response()).status == 200
        assert (bench.requests[0].body, "expect" in bench.requests[0].headers) == (b"up", False)


async def test_an_upstream_that_refuses_an_upload_early_is_heard():
    async def upstream(peer):
        await peer.until(b"\r\n\r\n")
        await peer.respond(b"too big", status="413 Too Large")
        await trio.sleep_forever()

    async with gateway() as bench:
        bench.handler = upstream
        response = await bench.get(method="PUT", body=bytes(30_000_000))
        assert (response.status, response.body) == (413, b"too big")


@pytest.mark.parametrize(
    "reply",
    [
        f"{KEY}\r\n\r\n",
        f"HTTP/1.1 200 OK\r\n{KEY}\r\n\r\n",
        f"HTTP/1.1 200 OK\r\nContent-Length: {KEY}\r\n\r\n",
        f"HTTP/1.1 200 {KEY}",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        f"HTTP/1.1 200 OK\r\nX: {'x' * 70_000}\r\n\r\n",
    ],
    ids=range(6),
)
async def test_a_malformed_response_is_a_502_that_quotes_none_of_it(reply):
    async with gateway() as bench:
        bench.replies_with(reply.encode(), then_close=True)
        response = await bench.get()
        assert (response.status, response.reason) == (502, "upstream_failed")
        assert KEY[4:12].encode() not in response.body


@pytest.mark.parametrize("head", [b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n", CHUNKED + b"63\r\n"])
async def test_a_cut_response_is_an_error_for_the_client_and_in_the_log(head):
    async with gateway() as bench:
        bench.replies_with(head + b"some " + KEY[:20].encode(), then_close=True)
        response, row = await bench.get(), await bench.row()
        assert (response.status, response.complete, response.body) == (200, False, b"some ")
        assert "cut its response short" in row["error"]


async def test_a_failed_body_that_ends_by_closing_is_reset():
    async with gateway() as bench:
        bench.replies_with(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n\x1f\x8b\x08", then_close=True)
        client = await bench.http1()
        await client.request()
        assert client.was_reset
        assert (await bench.row())["failure"] == "unscrubbable"


async def test_a_client_that_leaves_ends_its_upstream_request():
    async def upstream(peer):
        await peer.next_request()
        await client.stream.aclose()
        await peer.until_closed()
        closed.set()

    closed = trio.Event()
    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http1()
        await client.send(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        await closed.wait()
        row = await bench.row()
        assert (row["status"], "cut short" in row["error"]) == (None, True)


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("POST", 502)])
async def test_only_a_repeatable_request_is_sent_again_when_an_idle_connection_dies(method, status):
    async def upstream(peer):
        await peer.next_request()
        await peer.respond()
        await peer.next_request()

    async with gateway() as bench:
        bench.handler = upstream
        client = await bench.http1()
        await client.request()
        assert (await client.request(method)).status == status


async def test_a_101_that_is_not_websocket_opens_no_tunnel():
    async with gateway() as bench:
        bench.replies_with(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\nraw")
        for protocol in ("h2c", "websocket"):
            response = await bench.get("/", {"Upgrade": protocol, "Connection": "upgrade"}, host=OPEN)
            assert (response.status, response.reason) == (502, "upstream_failed")
        assert "upgrade" not in bench.requests[0].headers


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", "bad_request"),
        ("Content-Length: 1\r\nContent-Length: 2\r\n\r\n", "bad_request"),
        ("Content-Length : 1\r\n\r\n", "bad_request"),
        ("Transfer-Encoding: identity\r\n\r\n", "bad_request"),
        ("X: a\rHost: other\r\n\r\n", "bad_request"),
        ("X: a\r\n Host: other\r\n\r\n", "bad_request"),
        (f"X: {'x' * limits.HEAD_BYTES}", "limit_reached"),
        (f"X: {'x' * limits.HEAD_BYTES}\r\n\r\n", "limit_reached"),
    ],
    ids=range(8),
)
async def test_a_request_that_could_be_read_two_ways_or_is_too_large_is_refused(rest, reason):
    async with gateway() as bench:
        client = await bench.http1()
        await client.send(f"POST / HTTP/1.1\r\nHost: {HOST}\r\n{rest}".encode())
        assert (await client.response()).reason == (await bench.row())["reason"] == reason
        assert bench.dials == []


async def test_an_endless_chunk_size_line_closes_the_connection():
    async with gateway() as bench:
        client = await bench.http1()
        head = f"PUT / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        await client.send(head + b"1;" + b"x" * 100_000)
        assert await client.until_closed() == b""
