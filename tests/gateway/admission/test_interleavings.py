"""Requests, reloads, phases and renewals in any order, with each request stopped at every wait of its life.

The world is a real gateway. What it may send is worked out here from the policy's document, with none of its code.
"""

import base64
import re
from contextlib import suppress
from itertools import count

import trio
import trio.testing
from hypothesis import given, settings, strategies as st
from pydantic import SecretBytes
from wsproto import frame_protocol, utilities

from keyless_gateway import SocketStream
from keyless_gateway.audit.records import parse_record
from tests.support.bench import gateway

HOSTS = ("a.example.test", "b.example.test")
PLACES = ("authorization", "x-team-key", "basic", "query", "body", "websocket")
VALUE = re.compile(rb"made-up-(\w+?)-value-(\d{4})")

secrets = st.fixed_dictionaries(
    {
        "to": st.lists(st.sampled_from(HOSTS), min_size=1, unique=True),
        "from": st.sampled_from(["one", "two"]).map(lambda name: {"command": [name], "ttl": 10}),
        "headers": st.sampled_from([[], ["x-team-key"], ["x-team-key"]]),
        "in": st.sampled_from(
            [["header"], ["header", "query", "body", "websocket"], ["body", "query", "websocket"]]
        ),
        "exclusive": st.just(False),
    },
    optional={"phases": st.sampled_from([["main"], ["main", "verifier"]])},
)
documents = st.fixed_dictionaries(
    {"allow": st.just(list(HOSTS)), "secrets": st.fixed_dictionaries({"TOKEN": secrets})},
    optional={"upstream": st.just({"connect_to": {HOSTS[0]: "127.0.0.1:443"}})},
)
steps = st.one_of(
    st.tuples(st.just("request"), st.sampled_from(HOSTS), st.sampled_from(PLACES)),
    st.tuples(st.just("reload"), documents),
    st.tuples(st.just("phase"), st.sampled_from(["main", "verifier"])),
    st.tuples(st.just("expire")),
    *[st.tuples(st.just("release"), st.integers(0, 5))] * 4,
)


class World:
    def __init__(self, document):
        self.document, self.phase = document, "main"
        self.bench = None
        self.gates = []  # what waits: lookups, dials, handshakes, bodies, messages, responses and commands
        self.waits = set()
        self.sent = []
        self.readings = {}  # each value's number, with the reload that its source came with
        self.source_since = 0
        self.numbers = count()

    async def wait(self, kind):
        self.waits.add(kind)
        self.gates.append(gate := trio.Event())
        try:
            await gate.wait()
        finally:
            self.gates.remove(gate)

    async def read_secret(self, secret, environ, may_prompt):
        number = next(self.numbers)
        self.readings[number] = self.source_since
        if self.bench and may_prompt:
            await self.wait("reload")
            self.readings[number] = self.source_since + 1
        elif self.bench:
            with trio.CancelScope(shield=True):  # so that a result can come late
                await self.wait("renewal")
        return {"TOKEN": SecretBytes(b"made-up-%b-value-%04d" % (secret.source.argv[0].encode(), number))}

    def attach(self, bench):
        async def resolve(host):
            await self.wait("lookup")
            return await look_up(host)

        async def connect(address, port):
            await self.wait("dial")
            stream = await dial(address, port)

            async def first_send(data):
                del stream.send
                await self.wait("handshake")
                await SocketStream.send(stream, data)

            stream.send = first_send
            return stream

        self.bench, look_up, dial = bench, bench.resolve, bench.connect
        bench.resolve, bench.connect, bench.handler = resolve, connect, self.upstream

    async def upstream(self, peer):
        while (request := await peer.next_request()).complete:
            host, headers = request.headers["host"], request.headers
            plain = headers.get("authorization", "")
            pair = base64.b64decode(plain[6:]) if plain.startswith("Basic ") else plain.encode()
            self.saw(host, "header", pair)
            self.saw(host, "x-team-key", headers.get("x-team-key", "").encode())
            self.saw(host, "query", request.target.encode())
            self.saw(host, "body", request.body)
            if "upgrade" in headers:
                return await self.websocket(peer, host)
            await self.wait("response")
            await peer.respond()

    async def websocket(self, peer, host):
        accept = utilities.generate_accept_token(b"").decode()
        head = f"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}"
        await peer.send(f"HTTP/1.1 101 OK\r\n{head}\r\n\r\n".encode())
        frames = frame_protocol.FrameProtocol(client=False, extensions=[])
        while data := await peer.receive():
            frames.receive_bytes(data)
            for frame in frames.received_frames():
                self.saw(host, "websocket", bytes(frame.payload))

    def saw(self, host, place, text):
        secret = self.document["secrets"]["TOKEN"]
        for source, number in VALUE.findall(text):
            assert host in secret["to"]
            assert self.phase in secret.get("phases", [self.phase])
            assert [source.decode()] == secret["from"]["command"]
            assert self.readings[int(number)] == self.source_since
            assert ("header" if place == "x-team-key" else place) in secret["in"]
            assert place != "x-team-key" or place in secret["headers"]
            self.sent.append((host, place))

    async def request(self, host, place):
        text = self.bench.placeholder
        header = {
            "basic": f"Authorization: Basic {base64.b64encode(f'git:{text}'.encode()).decode()}",
            "body": f"Content-Length: {len(text)}",
            "websocket": "Connection: Upgrade\r\nUpgrade: websocket",
            "query": "Accept: */*",
        }.get(place, f"{place}: {text}")
        with suppress(trio.BrokenResourceError):
            client = await self.bench.http1(host)
            for _ in range(2):  # the second finds a connection to use again
                await client.send(
                    f"GET /?{text * (place == 'query')} HTTP/1.1\r\nHost: {host}\r\n{header}\r\n\r\n".encode()
                )
                if place == "websocket":
                    return await self.talk(client, text.encode())
                if place == "body":
                    await self.wait("body")
                    await client.send(text.encode())
                await client.response()
                await self.wait("idle")

    async def talk(self, client, text):
        if b" 101 " in await client.receive():
            for _ in range(2):
                await self.wait("message")
                await client.send(frame_protocol.FrameProtocol(client=True, extensions=[]).send_data(text))

    async def change(self, document, phase, turn):
        async with turn:
            document, phase = document or self.document, phase or self.phase
            await self.bench.change(document, phase)
            self.source_since += (
                document["secrets"]["TOKEN"]["from"] != self.document["secrets"]["TOKEN"]["from"]
            )
            self.document, self.phase = document, phase

    async def play(self, steps, clock):
        turn, nursery = trio.StrictFIFOLock(), self.bench.nursery
        for name, *arguments in steps:
            if name == "request":
                nursery.start_soon(self.request, *arguments)
            elif name in ("reload", "phase"):
                nursery.start_soon(
                    self.change, *((*arguments, None) if name == "reload" else (None, *arguments)), turn
                )
            elif name == "expire":
                clock.jump(11)
            elif self.gates:
                self.gates[arguments[0] % len(self.gates)].set()
            await settled()
        while self.gates:
            self.gates[0].set()
            await settled()


async def settled():
    """Loopback delivers as it is written to, so once no task can run, all that was sent has been seen."""
    await trio.testing.wait_all_tasks_blocked()


async def inline(function, *arguments, **_):
    return function(*arguments)


def test_no_upstream_sees_a_value_that_the_policy_in_force_did_not_bind_to_it(monkeypatch):
    waits, sent = set(), set()

    async def run(document, steps, clock):
        monkeypatch.setattr(
            "keyless_gateway.secrets.vault.read_secret", (world := World(document)).read_secret
        )
        async with gateway(document, patience=10_000) as bench:
            world.attach(bench)
            await world.play(steps, clock)
            rows = await bench.rows(0)
            assert "internal_error" not in repr(rows)
            assert {host for host, _ in world.sent} <= announced(bench)
        waits.update(world.waits)
        sent.update(place for _, place in world.sent)

    @settings(max_examples=120)
    @given(documents, st.lists(steps, min_size=12, max_size=40))
    def check(document, steps):
        trio.run(run, document, steps, clock := trio.testing.MockClock(), clock=clock)

    monkeypatch.setattr(trio.to_thread, "run_sync", inline)
    check()
    assert waits == {
        "lookup",
        "dial",
        "handshake",
        "body",
        "message",
        "response",
        "idle",
        "renewal",
        "reload",
    }
    assert sent == {"header", "x-team-key", "query", "body", "websocket"}


def announced(bench):
    """The hosts that the log says a secret was about to go to."""
    records = list(map(parse_record, bench.handle.log.path.read_bytes().splitlines()))
    hosts = {each["id"]: each["host"] for each in records if each["type"] == "begin"}
    return {
        hosts[each["id"]]
        for each in records
        if each["type"] in ("begin", "event") and each.get("secrets") and "id" in each
    }
