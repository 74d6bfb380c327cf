"""The parsers that we wrote, each as a function of bytes that may raise only the errors that it names."""

import json
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from mitmproxy.http import Headers, Request

from keyless.errors import TaskError
from keyless.trials.task import parse_config
from keyless.wires.relay import RelayWire
from keyless.wires.relay_program import DATA, OPEN, QUERY, WINDOW, frame, take_frames
from keyless_gateway import dns, proxy
from keyless_gateway.audit.reader import read_rows
from keyless_gateway.audit.review import Review
from keyless_gateway.audit.verify import verify
from keyless_gateway.errors import AuditError, Refusal
from keyless_gateway.inspectors.tokens import Capture
from keyless_gateway.scrub import grpc
from keyless_gateway.scrub.websocket import Frames
from keyless_gateway.secrets.sigv4 import Chunks, Signature, Signer
from keyless_policies.editing import with_allowed
from keyless_policies.errors import PolicyError
from keyless_policies.load import load_policy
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


def relay_frames(data):
    wire, buffer, frames = RelayWire(None), bytearray(), []
    with suppress(ValueError):
        for piece in _pieces(data):
            buffer += piece
            frames += take_frames(buffer)
            wire.feed(piece)
        assert b"".join(frame(*each) for each in frames) + buffer == data
        assert all(len(stream._buffer) <= WINDOW for stream in wire.streams.values())


def policy_file(data):
    if not re.search(rb"use|ca|\\", data):  # those would read other files
        with suppress(PolicyError):
            load_policy(Path(_folder().name, "p.yaml"), content=data)
            with_allowed(data, "p.yaml", ["a.test"])


def audit_log(data):
    (path := Path(_folder().name, "log")).write_bytes(b'{"type":"run","format":1}\n' * (len(data) % 2) + data)
    with suppress(AuditError):
        assert verify(path, SIGNER.public_key()).state != "sealed"
        review = Review()
        for row in read_rows(path):
            review.add(row)
        review.as_data()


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
    relay_frames: [frame(OPEN, 1, bytes(6)) + frame(DATA, 1, b"abc") + frame(QUERY, 0, bytes(9))],
    policy_file: [
        b"allow:\n  - {host: '*.a.test:8', paths: [/a/**], limit: {total: 1}}\ndeny: 10.0.0.0/8\n"
        b"secrets: {K: {to: &x [b.test], in: body}}\nsandbox: {memory: 1g, mount: 'a:/b:ro', timeout: 5m}\n"
        b"upstream: {proxy: 'http://a:b@c:1', connect_to: {a.test: '[::1]:1'}}\ntests: [{request: GET a.test, expect: deny}]"
    ],
    audit_log: [
        b'{"type":"begin","id":1,"time":"t","host":"a","secrets":["K"],"carried":[]}\n{"type":"end","id":1,"sent":9000000}\n'
    ],
    task_file: [
        b'artifacts = ["/a"]\n[environment]\nmemory = "2G"\nallow_internet = true\n[[steps]]\nname = "a"\nmin_reward = 1\n'
    ],
}
