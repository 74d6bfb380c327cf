"""What reading a model's request and its events adds, with client, gateway and upstream on one loop."""

import json
import statistics
import time

import trio

from tests.support.bench import gateway
from tests.support.calls import events
from tests.support.pki import HOST

_TURNS, _ROUNDS, _EVENTS = 500, 30, 200
_CODE = 'def example(path):\n    return open(path).read().split("\\n")  # words, and more words\n' * 44
_CALL = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "/workspace/a.py"}}
_TURN = [
    {"role": "assistant", "content": [{"type": "text", "text": "I will read it."}, _CALL]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": _CODE}]},
]
BODY = json.dumps({"model": "claude-sonnet-4-5", "max_tokens": 1000, "messages": _TURN * _TURNS}).encode()
_EVENT = events({"type": "content_block_delta", "delta": {"text": "word"}})


async def _has_arrived(upstream):
    """It keeps nothing, so that the upstream's own work is not what is timed."""
    count = 0
    while count <= len(BODY) or not upstream.received.endswith(b"}"):
        upstream.received = b""
        if not (data := await upstream.receive()):
            return False
        count += len(data)
    return True


async def _measure(api):
    async def answer(upstream):
        while await _has_arrived(upstream):
            await upstream.send(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            )
            async for event in wanted:
                await upstream.send(b"%x\r\n%b\r\n" % (len(event), event))
                if not event:
                    break

    async def timed(marker, work):
        client.received, started = b"", time.perf_counter()
        await work
        await client.until(marker)
        return 1000 * (time.perf_counter() - started)

    (want, wanted), requests, delays = trio.open_memory_channel(1), [], []
    limits = {} if api == "none" else {"budget": {"usd": 1e6}}
    async with gateway(
        {"secrets": {"TOKEN": {"to": [{"host": HOST, "api": api}], **limits}}}, patience=300
    ) as bench:
        bench.handler, client = answer, await bench.http1()
        head = f"POST /v1/messages HTTP/1.1\r\nHost: {HOST}\r\nx-api-key: {bench.placeholder}\r\nContent-Length: {len(BODY)}"
        for _ in range(_ROUNDS):
            requests.append(await timed(b"\r\n\r\n", client.send(f"{head}\r\n\r\n".encode() + BODY)))
            # Each event must arrive before the next is sent, so one that was held back would never end.
            delays += [await timed(_EVENT, want.send(_EVENT)) for _ in range(_EVENTS // _ROUNDS)]
            await timed(b"0\r\n\r\n", want.send(b""))
    return {"request, ms": statistics.median(requests), "event, ms": statistics.median(delays)}


def measure():
    return {
        name: trio.run(_measure, api)
        for name, api in (("unread", "none"), ("read, under a budget", "anthropic"))
    }
