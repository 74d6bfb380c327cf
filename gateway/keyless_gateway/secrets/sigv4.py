"""AWS Signature Version 4: checks the sandbox's signature, and signs the same request again. No I/O.

Signers differ in how they write a request down. A signature that verifies shows which way this client took,
so the second signature covers exactly what the first did. A library's signer cannot be told that.
"""

import hashlib
import hmac
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from keyless_gateway import limits
from keyless_gateway.errors import Refusal, refusal
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from mitmproxy.http import Request

_AUTHORIZATION = re.compile(
    rb"AWS4-HMAC-SHA256 +Credential=([^/]+)/(\d{8}/[\w-]*/[\w.-]+/aws4_request), *"
    rb"SignedHeaders=([a-z0-9;_.-]+), *Signature=([0-9a-f]{64})"
)
_WHOLE = re.compile(rb"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_CHUNKED = (b"STREAMING-AWS4-HMAC-SHA256-PAYLOAD", b"STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER")
_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,8});chunk-signature=[0-9a-f]{64}\r\n")
_TRAILER = re.compile(rb"((?:[\w-]+:[^\r\n]*(?:\r?\n)+)+?)x-amz-trailer-signature:[0-9a-f]{64}(\s*)")
_CHUNK_HEAD_BYTES = 100
_TOKEN = b"x-amz-security-token"


class Signer(NamedTuple):
    key_id: bytes
    token: bytes
    sign: Callable[[bytes], bytes]

    def __repr__(self) -> str:
        return "<Signer>"


def unsignable(what: str) -> Refusal:
    return refusal(Reason.UNSIGNABLE, f"The gateway cannot sign {what}.")


class Signature:
    def __init__(self, request: "Request") -> None:
        header = _joined(request, b"authorization")
        if not header:
            raise unsignable("a presigned URL, which would work without it: send a signed request")
        if not (match := _AUTHORIZATION.fullmatch(header)):
            kind = (
                "SigV4A"
                if b"ECDSA" in header
                else "Signature Version 2"
                if header.startswith(b"AWS ")
                else "this"
            )
            raise unsignable(f"{kind}: use AWS4-HMAC-SHA256")
        self._key_id, self.scope, names, self._given = match.groups()
        self._names = names.split(b";")
        self.service: str = self.scope.split(b"/")[2].decode().lower()
        self._request = request
        self._date = _joined(request, b"x-amz-date")
        self._payload = _joined(request, b"x-amz-content-sha256")
        self._start = b""
        if b"host" not in self._names or not self._date.startswith(self.scope[:8]):
            raise unsignable(
                "a request whose signature leaves out Host, or that has no X-Amz-Date of its day"
            )
        if self._payload and not (_WHOLE.fullmatch(self._payload) or self._payload in _CHUNKED):
            raise unsignable(f"a payload of the kind {self._payload[:60].decode(errors='replace')}")

    @property
    def needs_body(self) -> bool:
        return not self._payload

    def verify(self, signer: Signer, body: bytes) -> None:
        """The signer holds the placeholders."""
        self._payload = self._payload or _digest(body)
        for start in _starts(self._request):
            self._start = start
            if self._key_id == signer.key_id and hmac.compare_digest(
                self._sign(signer, self._request, self._names), self._given
            ):
                return
        raise refusal(
            Reason.FOREIGN_CREDENTIAL, "The request is not signed with this sandbox's AWS credentials."
        )

    def sign_again(self, signer: Signer, request: "Request") -> "Chunks | None":
        """Returns what signs the body, if its chunks have signatures of their own."""
        headers = request.headers
        headers.pop(_TOKEN, None)
        if signer.token:
            headers[_TOKEN] = signer.token
        names = sorted({name for name in (*self._names, _TOKEN) if name in headers or name == b"host"})
        signature = self._sign(signer, request, names)
        parts = (signer.key_id, self.scope, b";".join(names), signature)
        headers[b"authorization"] = (
            b"AWS4-HMAC-SHA256 Credential=%b/%b, SignedHeaders=%b, Signature=%b" % parts
        )
        return (
            Chunks(signer, self._date + b"\n" + self.scope, signature) if self._payload in _CHUNKED else None
        )

    def _sign(self, signer: Signer, request: "Request", names: list[bytes]) -> bytes:
        headers = b"".join(b"%b:%b\n" % (name, _joined(request, name)) for name in names)
        canonical = b"\n".join([self._start, headers, b";".join(names), self._payload])
        return signer.sign(b"\n".join([b"AWS4-HMAC-SHA256", self._date, self.scope, _digest(canonical)]))


class Chunks:
    """Signs each chunk of a streamed payload again. No length changes."""

    def __init__(self, signer: Signer, context: bytes, seed: bytes) -> None:
        self._signer = signer
        self._context = context
        self._previous = seed
        self._buffer = bytearray()
        self._ended = False

    @property
    def held(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while not self._ended and (match := _CHUNK_HEAD.match(bytes(self._buffer[:_CHUNK_HEAD_BYTES]))):
            start, size = match.end(), int(match[1], 16)
            if size > limits.MESSAGE_BYTES:
                raise unsignable(f"a chunk of over {limits.MESSAGE_BYTES // limits.MIB} MiB")
            end = start + size + 2 * bool(size)
            if len(self._buffer) < end:
                return
            chunk, self._ended = bytes(self._buffer[start:end]), not size
            del self._buffer[:end]
            signature = self._next(b"PAYLOAD", _digest(b"") + b"\n" + _digest(chunk[:size]))
            yield b"%b;chunk-signature=%b\r\n%b" % (match[1], signature, chunk)
        if len(self._buffer) >= (limits.KIB if self._ended else _CHUNK_HEAD_BYTES):
            raise unsignable("a streamed payload that is malformed")

    def finish(self) -> bytes:
        rest = bytes(self._buffer)
        if self._ended and not rest.strip():
            return rest
        if not (self._ended and (match := _TRAILER.fullmatch(rest))):
            raise unsignable("a streamed payload that is malformed")
        lines = b"".join(line + b"\n" for line in match[1].splitlines() if line)
        return b"%bx-amz-trailer-signature:%b%b" % (
            match[1],
            self._next(b"TRAILER", _digest(lines)),
            match[2],
        )

    def _next(self, kind: bytes, digests: bytes) -> bytes:
        self._previous = self._signer.sign(
            b"\n".join([b"AWS4-HMAC-SHA256-" + kind, self._context, self._previous, digests])
        )
        return self._previous


def _starts(request: "Request") -> Iterator[bytes]:
    """The first three lines of the canonical request, in each way that a signer writes them."""
    path, _, query = request.data.path.partition(b"?")
    pairs = [pair.partition(b"=")[::2] for pair in query.split(b"&") if pair]
    encoded = [
        tuple(_encoded(unquote_to_bytes(part.replace(b"+", b" ")), "") for part in pair) for pair in pairs
    ]
    tidy = re.sub(rb"/(\.?/)+", b"/", path)
    normal = posixpath.normpath(tidy).rstrip(b"/")  # signers disagree on the slash that a final `..` leaves
    plain = (path, unquote_to_bytes(path), tidy, normal or b"/", normal + b"/")
    paths = (path, *(_encoded(each, "/") for each in plain))
    for written in dict.fromkeys(b"&".join(map(b"=".join, sorted(each))) for each in (encoded, pairs)):
        yield from (b"\n".join([request.data.method, each, written]) for each in dict.fromkeys(paths))


def _encoded(text: bytes, safe: str) -> bytes:
    return quote_from_bytes(text, safe).encode()


def _joined(request: "Request", header: bytes) -> bytes:
    values = [b" ".join(value.split()) for name, value in request.headers.fields if name.lower() == header]
    return b",".join(values) or (request.data.authority if header == b"host" else b"")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
