import base64
import gzip
import json
import random
import tracemalloc
import zlib
from functools import partial
from urllib.parse import quote

import brotli
import pytest
from mitmproxy.http import Response

from keyless_gateway import Refusal
from keyless_gateway.scrub.codings import zstd
from keyless_gateway.scrub.needle import Needle
from keyless_gateway.scrub.response import ResponseScrubber
from keyless_gateway.scrub.scrubber import Scrubber
from tests.support.bench import gateway
from tests.support.pki import HOST, KEY

AWKWARD_KEY = 'made/up+key="with=all'
ARCHIVE = random.Random(0).randbytes(300_000).hex().encode()
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
CODINGS = {
    "gzip": (gzip.compress, gzip.decompress),
    "deflate": (zlib.compress, zlib.decompress),
    "br": (lambda data: brotli.compress(data, quality=3), brotli.decompress),
    "zstd": (zstd.compress, zstd.decompress),
}


def reply(body, *headers, status="200 OK"):
    return (
        "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {len(body)}", *headers, "", ""]).encode() + body
    )


def scrubbing(coding, content_type=""):
    response = Response.make(200, b"", {"content-type": content_type})
    response.headers["content-encoding"] = coding
    return ResponseScrubber(
        Scrubber([Needle(KEY.encode(), b"p" * len(KEY), b"ghp_")]), response, has_body=True
    )


async def test_the_status_line_headers_and_body_are_scrubbed_and_counted():
    encoded = base64.b64encode(f"user:{KEY}".encode())
    async with gateway() as bench:
        bench.replies_with(
            reply(KEY.encode() + b" " + encoded, f"X-Echo: {KEY}", f"{KEY}: 1", status=f"200 {KEY}")
        )
        client = await bench.http1()
        response = await client.request()
        raw, basic = response.body.decode().split()
        assert (raw, base64.b64decode(basic).decode()) == (bench.placeholder, f"user:{bench.placeholder}")
        assert KEY.encode() not in client.received
        assert (response.complete, "content-length" in response.headers) == (True, True)
        assert (await bench.row())["scrubbed"] == 5


async def test_a_host_that_never_had_a_key_is_not_touched():
    raw = reply(gzip.compress(KEY.encode()), "Content-Encoding: gzip")
    async with gateway() as bench:
        bench.replies_with(raw)
        client = await bench.http1("open.example.test")
        await client.request()
        assert client.received == raw


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("client_kind", ["http1", "http2"])
async def test_a_compressed_body_is_scrubbed_and_keeps_its_coding(coding, client_kind):
    compress, decompress = CODINGS[coding]
    async with gateway() as bench:
        bench.replies_with(reply(compress(f"a {KEY} b".encode() * 20_000), f"Content-Encoding: {coding}"))
        response = await (await getattr(bench, client_kind)()).request()
        assert (response.complete, response.headers["content-encoding"]) == (True, coding)
        assert decompress(response.body) == f"a {bench.placeholder} b".encode() * 20_000


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        *((name, compress(f"<{KEY}>".encode())) for name, (compress, _) in CODINGS.items()),
        ("gzip", gzip.compress(f"<{KEY[:9]}".encode()) + gzip.compress(f"{KEY[9:]}>".encode())),
        ("zstd", zstd.compress(f"<{KEY[:9]}".encode()) + zstd.compress(f"{KEY[9:]}>".encode())),
        ("deflate", zlib.compress(f"<{KEY}>".encode(), wbits=-15)),
    ],
    ids=range(7),
)
def test_a_compressed_body_is_scrubbed_at_every_split(coding, body):
    for split in range(len(body)):
        stream = scrubbing(coding)
        output = b"".join([*stream.feed(body[:split]), *stream.feed(body[split:]), stream.finish()])
        assert CODINGS[coding][1](output) == b"<" + b"p" * len(KEY) + b">"


def test_a_compressed_event_can_be_read_before_the_stream_ends():
    encoder, decoder, stream = zlib.compressobj(wbits=31), zlib.decompressobj(31), scrubbing("gzip")
    for event in (b"data: one\n\n", b"data: two\n\n"):
        chunk = encoder.compress(event) + encoder.flush(zlib.Z_SYNC_FLUSH)
        assert decoder.decompress(b"".join(stream.feed(chunk))) == event


@pytest.mark.parametrize("coding", CODINGS)
def test_a_bomb_is_inflated_in_bounded_memory(coding):
    bomb, stream = CODINGS[coding][0](bytes(100_000_000)), scrubbing(coding)
    tracemalloc.start()
    try:
        pieces = sum(1 for _ in stream.feed(bomb))
        stream.finish()
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
    assert pieces > 100


@pytest.mark.parametrize(
    "raw",
    [
        reply(KEY.encode(), "Content-Encoding: compress"),
        reply(gzip.compress(gzip.compress(KEY.encode())), "Content-Encoding: gzip", "Content-Encoding: gzip"),
        reply(gzip.compress(KEY.encode()), "Content-Encoding: gzip", status="206 Partial Content"),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n" + gzip.compress(KEY.encode()),
    ],
    ids=range(4),
)
async def test_a_body_that_cannot_be_read_is_not_passed_on(raw):
    async with gateway() as bench:
        bench.replies_with(raw)
        response = await bench.get()
        assert (response.status, response.reason) == (502, "unscrubbable")


async def test_escaped_forms_in_text_become_the_placeholder_and_the_framing_holds():
    body = '{"json": %s, "url": "%s"}' % (json.dumps(AWKWARD_KEY).replace("/", "\\/"), quote(AWKWARD_KEY))  # noqa: UP031
    async with gateway(key=AWKWARD_KEY) as bench:
        bench.replies_with(reply(body.encode(), "Content-Type: application/json"))
        response = await bench.get()
        assert response.complete
        assert json.loads(response.body) == {"json": bench.placeholder, "url": bench.placeholder}


async def test_a_body_of_no_stated_type_keeps_its_length():
    body = b"\0" + quote(AWKWARD_KEY).encode() + b"\0"
    async with gateway(key=AWKWARD_KEY) as bench:
        bench.replies_with(reply(body))
        response = await bench.get()
        assert response.body == b"\0" + bench.placeholder.encode().ljust(len(body) - 2, b"x") + b"\0"


@pytest.mark.parametrize("coding", [*CODINGS, "aws-chunked", "gzip,aws-chunked"])
@pytest.mark.parametrize(
    "kind",
    [
        "Content-Type: application/x-tar",
        "Content-Type: text/csv\r\nx-amz-request-id: 1",
        f"Content-Type: {DOCX}",
    ],
)
async def test_what_is_stored_arrives_as_it_was_sent_whole_or_in_ranges(coding, kind):
    packed = CODINGS.get(coding.split(",")[0], [bytes])[0](ARCHIVE)
    head, size = (kind, f"Content-Encoding: {coding}", "x-amz-checksum-crc32: c3Vt"), len(packed)
    async with gateway() as bench:
        bench.replies_with(reply(packed, *head))
        whole = await bench.get(headers=bench.bearer)
        assert (whole.body, whole.headers["content-length"]) == (packed, str(size))
        assert whole.headers["x-amz-checksum-crc32"] == "c3Vt"
        for start, end in ((0, size // 2), (size // 2, size)):
            place = f"Content-Range: bytes {start}-{end - 1}/{size}"
            bench.replies_with(reply(packed[start:end], *head, place, status="206 Partial Content"))
            part = await bench.get(headers=bench.bearer)
            assert (part.status, part.complete, part.body) == (206, True, packed[start:end])


@pytest.mark.parametrize("coding", [*CODINGS, "identity"])
async def test_an_archive_that_holds_a_key_is_cut(coding):
    packed = CODINGS.get(coding, [bytes])[0](ARCHIVE + KEY.encode() + ARCHIVE)
    async with gateway() as bench:
        bench.replies_with(reply(packed, "Content-Type: application/x-tar", f"Content-Encoding: {coding}"))
        response, row = await bench.get(), await bench.row()
        assert (response.complete, packed.startswith(response.body)) == (False, True)
        assert (row["failure"], "real value of TOKEN" in row["error"], row["scrubbed"]) == (
            "unscrubbable",
            True,
            1,
        )


@pytest.mark.parametrize(
    ("coding", "compress", "inflate"),
    [
        ("identity", bytes, bytes),
        ("gzip", gzip.compress, lambda data: zlib.decompressobj(31).decompress(data)),
        (
            "gzip",
            partial(gzip.compress, compresslevel=0),
            lambda data: zlib.decompressobj(31).decompress(data),
        ),
        ("br", brotli.compress, lambda data: brotli.Decompressor().process(data)),
        # Its decoder shows nothing of a block until the end, so no part of the block may go.
        ("zstd", zstd.compress, lambda data: KEY.encode() * (len(data) > 0)),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("step", [1, 7, 50])
def test_no_part_of_a_key_goes_before_the_cut(coding, compress, inflate, step):
    packed, sent = compress(b"some text " * 20 + KEY.encode() + b" and more"), bytearray()
    stream = scrubbing(coding, "application/x-tar")
    with pytest.raises(Refusal, match="real value"):
        for start in range(0, len(packed), step):
            for piece in stream.feed(packed[start : start + step]):
                sent += piece
    assert KEY.encode()[:5] not in inflate(bytes(sent))


async def test_a_checksum_of_text_that_is_changed_does_not_go_stale():
    body = gzip.compress(b'{"Item": {}}')
    head = (
        "Content-Type: application/x-amz-json-1.0",
        "Content-Encoding: gzip",
        f"x-amz-crc32: {zlib.crc32(body)}",
    )
    async with gateway() as bench:
        bench.replies_with(reply(body, *head))
        response = await bench.get()
        assert (gzip.decompress(response.body), response.headers.get("x-amz-crc32")) == (
            b'{"Item": {}}',
            None,
        )


@pytest.mark.parametrize("key", ["made-up!key-0123456789", "made&up<key>-0123456789", KEY + "!"])
async def test_text_with_no_line_break_streams_whatever_the_key(key):
    async with gateway(key=key) as bench:
        bench.replies_with(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        client = await bench.http1()
        await client.send(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        await client.until(b"\r\n\r\n")
        for number in range(9):
            await bench.upstreams[0].send(b"7\r\npart %d \r\n" % number)
            await client.until(b"part %d " % number)
        assert client.received.count(b"\r\n7\r\n") == 9
