"""Requests with bodies that inspectors read, for a gateway on the bench."""

import json

from tests.support.pki import HOST

JSON = {"Content-Type": "application/json"}
OLD, NEW, NONE = "1" * 40, "2" * 40, "0" * 40


async def post(bench, path, body, headers=None, host=HOST, **options):
    """It carries TOKEN, if the host is that secret's."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    bearer = bench.bearer if host == HOST and "TOKEN" in bench.handle.placeholders else {}
    return await bench.get(
        path, {**JSON, **bearer, **(headers or {})}, host=host, body=body, **{"method": "POST", **options}
    )


def answering(bench, body, headers=JSON):
    async def handler(peer):
        while (request := await peer.next_request()).complete:
            bench.requests.append(request)
            await peer.respond(body if isinstance(body, bytes) else json.dumps(body).encode(), headers)

    bench.handler = handler


def events(*each):
    return b"".join(
        f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode() for event in each
    )


def packets(*lines):
    return b"".join(b"%04x%b" % (len(line) + 4, line.encode()) for line in lines) + b"0000"


def push_of(*refs, abilities=""):
    first, *rest = (f"{OLD} {NONE if ref[0] == ':' else NEW} {ref.removeprefix(':')}" for ref in refs)
    return packets(f"{first}\0{abilities}", *rest) + b"PACK"


def tool_call(name, **arguments):
    return {
        "jsonrpc": "2.0",
        "id": 7,
        "method": "tools/call",
        "params": {"name": name, "arguments": arguments},
    }
