import gzip
import json

import pytest

from tests.support.bench import gateway
from tests.support.calls import answering, events, post, tool_call
from tests.support.pki import HOST

POLICY = {
    "allow": [{"host": HOST, "tools": ["list_*", "get"]}],
    "deny": [{"host": HOST, "tools": "list_keys"}],
}
TWICE = b'{"jsonrpc":"2.0","method":"tools/call","params":{"name":"get","n\\u0061me":"drop"}}'
CALLS = {
    "allowed": (tool_call("list_a"), {}, None),
    "other": (tool_call("drop"), {}, "tool_refused"),
    "denied": (tool_call("list_keys"), {}, "denied_by_rule"),
    "denied in other case": (tool_call("list_KEYS"), {}, "denied_by_rule"),
    "batch": ([tool_call("get"), tool_call("drop")], {}, "tool_refused"),
    "gzip": (
        gzip.compress(json.dumps(tool_call("drop")).encode()),
        {"Content-Encoding": "gzip"},
        "tool_refused",
    ),
    "a key twice": (TWICE, {}, "bad_request"),
    "a key in other case": ({**tool_call("get"), "Params": {"name": "drop"}}, {}, "bad_request"),
    "utf-16": (json.dumps(tool_call("drop")).encode("utf-16"), {}, "bad_request"),
    "headers agree": (
        tool_call("get", a="b"),
        {"Mcp-Method": "tools/call", "Mcp-Name": "get", "Mcp-Param-A": "b"},
        None,
    ),
    "another name": (tool_call("get"), {"Mcp-Name": "drop"}, "bad_request"),
    "another name, encoded": (tool_call("get"), {"Mcp-Name": "=?base64?ZHJvcA==?="}, "bad_request"),
    "another method": ({"jsonrpc": "2.0", "method": "ping"}, {"Mcp-Method": "tools/call"}, "bad_request"),
    "another parameter": (tool_call("get", a="b"), {"Mcp-Param-A": "c"}, "bad_request"),
    "a task": ({"jsonrpc": "2.0", "method": "tasks/get", "params": {"taskId": "t"}}, {"Mcp-Name": "t"}, None),
    "no call": ({"jsonrpc": "2.0", "id": 1, "method": "initialize"}, {}, None),
}


@pytest.mark.parametrize(("body", "headers", "reason"), CALLS.values(), ids=CALLS)
async def test_a_call_is_judged_by_its_body(body, headers, reason):
    async with gateway(POLICY) as bench:
        response = await post(bench, "/mcp", body, headers)
        assert (response.reason, len(bench.requests)) == (reason, 0 if reason else 1)


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
async def test_a_listing_holds_only_what_may_be_called(kind):
    listing = {
        "jsonrpc": "2.0",
        "id": 1,
        "result": {"tools": [{"name": n} for n in ("get", "drop", "list_keys")]},
    }
    async with gateway(POLICY) as bench:
        body = events(listing) if "stream" in kind else json.dumps(listing).encode()
        answering(bench, gzip.compress(body), {"Content-Type": kind, "Content-Encoding": "gzip"})
        response = await post(bench, "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        assert json.loads(response.body.removeprefix(b"data:"))["result"] == {"tools": [{"name": "get"}]}


async def test_a_call_is_recorded_with_no_rule_about_tools():
    async with gateway() as bench:
        await post(bench, "/mcp", tool_call("drop"), {"MCP-Protocol-Version": "2025-06-18"})
        assert (await bench.row())["tool"] == "drop"
