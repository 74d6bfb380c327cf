import pytest
import trio
from wsproto import ConnectionType, WSConnection, events
from wsproto.extensions import PerMessageDeflate

from keyless_gateway import limits
from tests.support.bench import gateway
from tests.support.pki import HOST, KEY


class Socket:
    def __init__(self, peer, role):
        self.peer, self.ws = peer, WSConnection(role)

    async def send(self, *outgoing):
        await self.peer.send(b"".join(map(self.ws.send, outgoing)))

    async def next(self):
        while not (event := next(self.ws.events(), None)):
            self.ws.receive_data(await self.peer.receive() or None)
        return event


async def connect(bench, talk, *, deflate=False, host=HOST, headers=None):
    def extensions():
        return [PerMessageDeflate()] if deflate else []

    async def upstream(peer):
        server = Socket(peer, ConnectionType.SERVER)
        bench.requests.append(await server.next())
        await server.send(events.AcceptConnection(extensions=extensions()))
        await talk(server)

    bench.handler = upstream
    client = Socket(await bench.http1(host), ConnectionType.CLIENT)
    extra = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
    await client.send(events.Request(host, "/ws", extensions=extensions(), extra_headers=extra))
    assert isinstance(await client.next(), events.AcceptConnection)
    return client


@pytest.mark.parametrize("deflate", [False, True])
async def test_the_handshake_is_swapped_and_all_that_comes_in_is_scrubbed(deflate):
    async def talk(server):
        heard.append((await server.next()).data)
        await server.send(
            events.TextMessage(f"é {KEY[:10]}", message_finished=False),
            events.Ping(KEY.encode()),
            events.TextMessage(KEY[10:]),
            events.BytesMessage(b"\0" + KEY.encode()),
            events.CloseConnection(4000, KEY),
        )
        await server.next()

    heard = []
    async with gateway() as bench:
        client = await connect(bench, talk, deflate=deflate, headers=bench.bearer)
        await client.send(events.TextMessage(text := bench.placeholder))
        ping, message, binary, close = [await client.next() for _ in range(4)]
        assert (ping.payload, message.data, binary.data) == (
            text.encode(),
            f"é {text}",
            b"\0" + text.encode(),
        )
        assert (close.code, close.reason, heard) == (4000, text, [text])
        assert (b"authorization", f"Bearer {KEY}".encode()) in bench.requests[0].extra_headers
        await client.send(close.response())
        await client.peer.until_closed()
        row = await bench.row()
        assert (row["kind"], row["status"], row["scrubbed"], row.get("error")) == ("websocket", 101, 4, None)


@pytest.mark.parametrize("deflate", [False, True])
async def test_a_message_over_the_limit_ends_the_connection(deflate):
    async def talk(server):
        await server.send(events.BytesMessage(bytes(limits.MESSAGE_BYTES + 1)))
        await trio.sleep_forever()

    async with gateway() as bench:
        client = await connect(bench, talk, deflate=deflate)
        assert isinstance(await client.next(), events.CloseConnection)
        assert "over the limit" in (await bench.row())["error"]


async def test_a_client_that_leaves_closes_the_upstream():
    async def talk(server):
        await server.send(events.TextMessage(KEY))
        await server.peer.until_closed()
        closed.set()

    closed = trio.Event()
    async with gateway() as bench:
        client = await connect(bench, talk, host="open.example.test")
        assert (await client.next()).data == KEY
        await client.peer.stream.aclose()
        await closed.wait()
