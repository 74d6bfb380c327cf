"""A real gateway between a test's client and its scripted upstream. Lookups and dials are fake."""

import math
import os
import socket
import ssl
import struct
import tempfile
from contextlib import asynccontextmanager, closing, suppress
from ipaddress import ip_address
from pathlib import Path

import trio

from keyless_gateway import (
    LOG_BYTES,
    Incoming,
    Recording,
    SocketStream,
    dns,
    open_session,
    read_rows,
    ungrouped,
)
from keyless_policies.hosts import as_address
from keyless_policies.load import load_policy
from tests.support import pki
from tests.support.peers import Http1, Http2
from tests.support.pki import HOST, KEY

PUBLIC_ADDRESS = "93.184.216.34"  # only ever handed to the fake dialler
BOUND = {"secrets": {"TOKEN": {"to": [HOST]}}, "allow": ["open.example.test"]}


def dns_query(name, record_type=1):
    labels = b"".join(bytes([len(label)]) + label for label in name.encode("latin-1").split(b"."))
    return struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + labels + b"\0" + struct.pack("!HH", record_type, 1)


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        return [trio.socket.from_stdlib_socket(each) for each in (near, listener.accept()[0])]


class Bench:
    def __init__(self, nursery, folder):
        self.nursery = nursery
        self.folder = folder
        self.handle = self.session = self.environ = None
        self.handler = self.answer_all
        self.upstream_tls = pki.server_context()
        self.answers = {}
        self.dead_addresses = set()
        self.lookups, self.dials, self.requests, self.upstreams = [], [], [], []
        self._arrivals, self._arrived = trio.open_memory_channel(math.inf)
        self._sockets = []

    # The wire.
    async def accept(self):
        return await self._arrived.receive()

    async def next_query(self):
        await trio.sleep_forever()

    # The network.
    async def resolve(self, host):
        self.lookups.append(host)
        return [ip_address(each) for each in self.answers.get(host, [PUBLIC_ADDRESS])]

    async def connect(self, address, port):
        self.dials.append((str(address), port))
        if str(address) in self.dead_addresses:
            raise ConnectionRefusedError(111, "refused")
        ours, theirs = tcp_pair()
        self.nursery.start_soon(self._serve, trio.SocketStream(theirs), port)
        return SocketStream(ours)

    async def _serve(self, stream, port):
        with closing(stream.socket), suppress(trio.BrokenResourceError):
            protocol = None
            if port != 80:
                stream = trio.SSLStream(stream, self.upstream_tls, server_side=True, https_compatible=True)
                await stream.do_handshake()
                protocol = stream.selected_alpn_protocol()
            self.upstreams.append(peer := Http2(stream, client=False) if protocol == "h2" else Http1(stream))
            await self.handler(peer)

    async def answer_all(self, peer):
        while (request := await peer.next_request()).complete:
            self.requests.append(request)
            await (peer.respond(request) if isinstance(peer, Http2) else peer.respond())

    def replies_with(self, raw, *, then_close=False):
        async def handler(peer):
            self.requests.append(await peer.next_request())
            await peer.send(raw)
            if not then_close:
                await peer.until_closed()

        self.handler = handler

    def upstream_speaks_http2(self):
        self.upstream_tls = pki.server_context(protocols=("h2", "http/1.1"))

    def policy(self, document):
        (self.folder / "ca.pem").write_bytes(pki.CA.cert_pem.bytes())
        upstream = {"ca": str(self.folder / "ca.pem"), **document.get("upstream", {})}
        return load_policy({**document, "upstream": upstream})

    async def change(self, document, phase=None, **environ):
        await self.handle.set_policy(self.policy(document), {**self.environ, **environ}, phase)

    # The sandbox.
    @property
    def placeholder(self):
        return self.handle.placeholders["TOKEN"]

    @property
    def bearer(self):
        return {"authorization": f"Bearer {self.placeholder}"}

    def dial(self, host=HOST, port=443):
        address = (
            host if as_address(host) else socket.inet_ntoa(dns.answer(self.session, dns_query(host))[-4:])
        )
        ours, theirs = tcp_pair()
        self._sockets.append(ours)
        self._arrivals.send_nowait(Incoming(SocketStream(theirs), address, port))
        return trio.SocketStream(ours)

    async def secured(self, host=HOST, port=443, *, protocol="http/1.1", server_name=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=self.session.authority.pem.decode())
        context.set_alpn_protocols([protocol])
        stream = trio.SSLStream(
            self.dial(host, port), context, server_hostname=server_name or host, https_compatible=True
        )
        await stream.do_handshake()
        return stream

    async def http1(self, host=HOST, port=443, **options):
        return Http1(self.dial(host, port) if port == 80 else await self.secured(host, port, **options), host)

    async def http2(self, host=HOST, port=443):
        return Http2(await self.secured(host, port, protocol="h2"), client=True, host=host)

    async def get(self, target="/", headers=None, *, host=HOST, port=443, method="GET", body=b""):
        return await (await self.http1(host, port)).request(method, target, headers, body)

    async def rows(self, count=1):
        """The rows that are not lookups, once that many are finished."""
        while True:
            rows = [row for row in read_rows(self.session.log.path) if row["kind"] != "dns"]
            if sum(row["ms"] is not None for row in rows) >= count:
                return rows
            await trio.sleep(0.005)

    async def row(self):
        (row,) = await self.rows()
        return row


@asynccontextmanager
async def gateway(policy=BOUND, *, key=KEY, environ=None, patience=40):
    with tempfile.TemporaryDirectory() as folder, ungrouped(), trio.fail_after(patience):
        async with trio.open_nursery() as nursery:
            bench = Bench(nursery, Path(folder))
            bench.environ = {"PATH": os.defpath, "TOKEN": key, **(environ or {})}
            handle = await open_session(
                bench.policy(policy), bench.environ, host_variables=os.environ, network=bench
            )
            handle.start_log(Recording(Path(folder, "audit.jsonl"), Path(folder), LOG_BYTES, "box", {}))
            with closing(handle):
                bench.handle, bench.session = handle, handle._session
                async with trio.open_nursery() as serving:
                    serving.start_soon(handle.serve, bench)
                    yield bench
                    serving.cancel_scope.cancel()
                assert key not in handle.log.path.read_text()
            nursery.cancel_scope.cancel()
            for sock in bench._sockets:
                sock.close()
