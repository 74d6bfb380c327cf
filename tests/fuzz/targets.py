"""The parsers that we wrote, each as a function of bytes that may raise only the errors that it names."""

import io
import json
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import trio
import trio.testing
from mitmproxy.http import Headers, Request

from keyless import KeylessError
from keyless.backends.relay import RelayWire
from keyless.guest.entries import read_entries
from keyless.guest.process import GuestProcess
from keyless.guest.program import trees
from keyless.guest.program.framing import CLOSE, DATA, DATAGRAM, NOTE, OPEN, WINDOW, frame
from keyless.spec.command import Capture as Output, Command
from keyless.spec.errors import TaskError
from keyless.trials.task import parse_config
from keyless_gateway import Filter, Reader, Source, Summary, dns, prices, proxy, write_har, write_ocsf
from keyless_gateway.admission.heads import read_head
from keyless_gateway.errors import AuditError, Refusal
from keyless_gateway.inspectors.documents import Documents
from keyless_gateway.inspectors.graphql import mutations_in
from keyless_gateway.inspectors.models import asking_for_usage, read_call
from keyless_gateway.inspectors.push import read_push
from keyless_gateway.inspectors.seam import parse_json
from keyless_gateway.inspectors.tokens import Capture
from keyless_gateway.inspectors.tools import read_calls
from keyless_gateway.inspectors.usage import HINT, Reported
from keyless_gateway.scrub import grpc
from keyless_gateway.scrub.websocket import Frames
from keyless_gateway.secrets.sigv4 import Chunks, Signature, Signer
from keyless_policies.editing import with_allowed
from keyless_policies.errors import PolicyError
from keyless_policies.load import load_policy
from tests.support.guests import container_with
from tests.support.logs import SIGNER

_SIGNER = Signer(b"id", b"token", lambda text: b"0" * 64)
_ZEROS = b"0" * 64


@cache
def _folder():
    return tempfile.TemporaryDirectory()


def _pieces(data):
    step = data[0] % 16 + 1 if data else 1
    return [data[start : start + step] for start in range(0, len(data), step)]


def dns_question(data):
    _, question = dns._question(data)
    assert data[12:].startswith(question)


def proxy_head(data):
    with suppress(Refusal):
        proxy.read_request(data, "t")
        assert re.search(b"proxy-authorization", data, re.IGNORECASE)


def aws_signature(data):
    target, *lines = data.split(b"\n")
    headers = Headers([line.partition(b":")[::2] for line in lines])
    request = Request("", 0, b"GET", b"", b"", target, b"HTTP/1.1", headers, None, None, 0, None)
    with suppress(Refusal):
        (signature := Signature(request)).verify(_SIGNER, b"")
        signature.sign_again(_SIGNER, request)


def aws_chunks(data):
    chunks = Chunks(_SIGNER, b"", b"")
    with suppress(Refusal):
        signed = b"".join(part for piece in _pieces(data) for part in chunks.feed(piece)) + chunks.finish()
        assert len(signed) == len(data)


def issued_tokens(data):
    with suppress(Refusal):
        clean = Capture({"t"}, lambda name, token: b"kept").in_body(data)
        if clean.startswith(b"{") and isinstance(parsed := json.loads(clean), dict):
            assert parsed.get("t") in (None, "", "kept")


def websocket_frames(data):
    for from_server in (True, False):
        frames = Frames("permessage-deflate" * (len(data) % 2), from_server=from_server)
        with suppress(Refusal):
            for piece in _pieces(data):
                for message in filter(None, frames.read(piece)):
                    frames.write(message)


def grpc_messages(data):
    messages = grpc.Messages("gzip")
    with suppress(Refusal):
        for piece in _pieces(data):
            list(messages.feed(piece))


def git_push(data):
    with suppress(ValueError):
        refs, _ = read_push(data)
        assert all(ref.removeprefix(":").startswith("refs/") and ".." not in ref for ref in refs)


def mcp_request(data):
    name, _, body = data.partition(b"\n")
    with suppress(ValueError, Refusal):
        calls = read_calls(parse_json(body), Headers([(b"mcp-name", name)] * bool(name)))
        assert all(call["name"].isascii() for call in calls)
        assert calls or b'"method":"tools/call"' not in body.partition(b",")[0] or not body.startswith(b'{"m')


def graphql_mutations(data):
    with suppress(Refusal):
        assert all(name.encode() in data for name in mutations_in(data.decode(errors="replace")))


def model_request(data):
    with suppress(Refusal):
        call = read_call(parse_json(data), len(data), "/v1/chat/completions", "tokens")
        most = prices.most("openai", call)
        assert min(most.input, most.output, most.usd or 0) >= 0
        if call.hides_usage:
            assert parse_json(asking_for_usage(data))["stream_options"]["include_usage"] is True


def model_response(data):
    for kind in ("text/event-stream", "application/json", "application/vnd.amazon.eventstream"):
        said = Reported()
        documents = Documents(kind, HINT, lambda event, said=said: said.see(event) or event)
        assert b"".join(map(documents.feed, _pieces(data))) + documents.finish() == data
        spent = said.usage and prices.reported("openrouter", (said.model,), said.usage)
        assert not spent or min(spent.input, spent.output, spent.usd or 0) >= 0


def relay_frames(data):
    multiplexer = RelayWire().multiplexer
    with suppress(ValueError):
        for piece in _pieces(data):
            multiplexer.feed(piece)
        assert data.endswith(multiplexer.unread)
        assert all(0 <= channel._room <= WINDOW for channel in multiplexer.channels.values())


def guest_frames(data):
    async def behave(say):
        for piece in filter(None, (data[: len(data) // 2], data[len(data) // 2 :])):
            await say(piece)

    async def call(work):
        with trio.fail_after(300), suppress(KeylessError):
            async with container_with(behave) as container:
                await work(container)

    for work in (
        lambda container: GuestProcess(container, Command(["a"], timeout=1)).run(None, Output(9), Output(9)),
        lambda container: container.guest.status("/a"),
    ):
        trio.run(call, work, clock=trio.testing.MockClock(autojump_threshold=0))


def guest_tree(data):
    with suppress(KeylessError):
        assert sum(len(content.read()) for _, content in read_entries(iter(_pieces(data)))) <= len(data)


def request_head(data):
    fields = [line.partition(b":")[::2] for line in data.split(b"\n") if line.partition(b":")[0].isascii()]
    sightings, _ = read_head(fields, data, lambda text: {b"PLACE": "K"} if b"PLACE" in text else {})
    assert sightings or b"PLACE" not in data


def policy_file(data):
    if not re.search(rb"use|ca|\\", data):  # those would read other files
        with suppress(PolicyError):
            load_policy(Path(_folder().name, "p.yaml"), content=data)
            with_allowed(data, "p.yaml", ["a.test"])


def audit_log(data):
    (path := Path(_folder().name, "log")).write_bytes(b'{"type":"run","format":1}\n' * (len(data) % 2) + data)
    with suppress(AuditError):
        reader, summary = Reader(path, SIGNER.public_key()), Summary()
        reader.on_event = summary.add_event
        json.dumps(summary.add_all(filter(Filter(words=("",)), reader.rows())).as_data(), allow_nan=False)
        assert reader.verdict.state != "sealed"
        for write in (write_har, write_ocsf):
            write([Source(Reader(path), Filter(), None)], io.BytesIO())


def task_file(data):
    with suppress(TaskError):
        parse_config(data.decode(errors="replace"))


SEEDS = {
    dns_question: [bytes(12) + b"\1a\4test\0\0\1\0\1"],
    proxy_head: [b"CONNECT [::1]:443 HTTP/1.1\r\nProxy-Authorization: Basic YTp0\r\n\r\n"],
    aws_signature: [
        b"/a/./%%2F?b=+&a\nx-amz-date:20260101T0Z\nauthorization:AWS4-HMAC-SHA256 "
        b"Credential=id/20260101/r/s/aws4_request, SignedHeaders=host;x-amz-date, Signature=%b" % _ZEROS
    ],
    aws_chunks: [
        b"1;chunk-signature=%b\r\na\r\n0;chunk-signature=%b\r\nx:y\r\nx-amz-trailer-signature:%b\r\n\r\n"
        % (_ZEROS, _ZEROS, _ZEROS)
    ],
    issued_tokens: [b'{"a": [{"t": "x"}], "t": "\\u0041"}', b"t=a%20b&c=d"],
    websocket_frames: [b"\x01\x01a\x89\x00\x80\x01b\x88\x04\x03\xe8ok", b"\xc1\x83\0\0\0\0J\x04\x00"],
    grpc_messages: [b"\0\0\0\0\1a\1\0\0\0\2\x1f\x8b"],
    git_push: [b"0076%b %b refs/heads/a\0 report-status\n0000PACK" % (_ZEROS[:40], b"1" * 40)],
    mcp_request: [
        b'a\n[{"method":"tools/call","jsonrpc":"2.0","id":1,"params":{"name":"a","arguments":{"b":1}}}]'
    ],
    graphql_mutations: [b"mutation { a: b(c: 1) { d } ...F } fragment F on M { ... { e } }"],
    model_request: [
        b'{"model":"gpt-4o","stream":true,"n":2,"max_tokens":9,"service_tier":"flex","stream_options":{},'
        b'"tools":[{"type":"web_fetch","allowed_domains":["a"]}],"input":[{"image_url":{"url":"http://a"}}]}'
    ],
    model_response: [
        b'data: {"type":"message_start","message":{"model":"gpt-4o","usage":{"input_tokens":1,"output_tokens":2}}}\n\n',
        b'{"model":"openai/gpt-4o","usage":{"prompt_tokens":1,"completion_tokens":2,"total_tokens":3,"cost":0.1}}',
        b'{"usage":{"total_input_tokens":1,"total_output_tokens":2,"iterations":[]}}',
    ],
    relay_frames: [
        frame(OPEN, 1, b'{"address": "", "port": 1}') + frame(DATA, 1, b"abc") + frame(DATAGRAM, 0, bytes(9))
    ],
    guest_frames: [
        frame(NOTE, 1, b'{"pid": 7}')
        + frame(DATA, 1, b"abc")
        + frame(NOTE, 1, b'{"code": 0, "ended": true}')
        + frame(CLOSE, 1),
        frame(NOTE, 1, b'{"error": "ENOENT", "path": "/", "cause": "a"}') + frame(CLOSE, 1),
    ],
    guest_tree: [trees.Entry(trees.LINK, 0, 0, 0, "a/b").holding(b"c") * 2],
    request_head: [b"authorization:Basic YTpQTEFDRQ==\nx-api-key:PLACE, sk-a1B2c3D4e5F6g7H8i9"],
    policy_file: [
        b"allow:\n  - {host: '*.a.test:8', paths: [/a/**], limit: {total: 1}}\ndeny: 10.0.0.0/8\n"
        b"secrets: {K: {to: &x [b.test], in: body}}\nsandbox: {memory: 1g, mount: 'a:/b:ro', timeout: 5m}\n"
        b"upstream: {proxy: 'http://a:b@c:1', connect_to: {a.test: '[::1]:1'}}\ntests: [{request: GET a.test, expect: deny}]"
    ],
    audit_log: [
        b'{"type":"begin","id":1,"time":"t","host":"a","kind":"http","method":"GET","secrets":["K"],"carried":[]}\n{"type":"end","id":1,"sent":9000000}\n'
    ],
    task_file: [
        b'artifacts = ["/a"]\n[environment]\nmemory = "2G"\nallow_internet = true\n[[steps]]\nname = "a"\nmin_reward = 1\n'
    ],
}
