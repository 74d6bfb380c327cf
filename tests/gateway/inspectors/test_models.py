"""Provider fetches, usage and budgets."""

import gzip
import json
from dataclasses import replace

import pytest
import trio
from wsproto.frame_protocol import FrameProtocol
from wsproto.utilities import generate_accept_token

from keyless_gateway.inspectors.models import read_call
from keyless_policies.model import Budget
from tests.support.bench import gateway
from tests.support.calls import JSON, answering, events, post
from tests.support.pki import HOST

OUT, OPEN = "https://out.example.test/a?b", "https://open.example.test/a"
SSE = {"Content-Type": "text/event-stream"}
CLAUDE = {"model": "claude-sonnet-4-5", "max_tokens": 1000, "messages": []}
USED = {
    "model": "claude-sonnet-4-5",
    "usage": {"input_tokens": 1000, "output_tokens": 1000},
}  # $3 and $15 a million


def model_api(api="anthropic", **limits):
    return gateway(
        {"secrets": {"TOKEN": {"to": [{"host": HOST, "api": api}], **limits}}, "allow": ["open.example.test"]}
    )


def block(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


FETCHES = {
    "image": lambda url: block(type="image", source={"type": "url", "url": url}),
    "in a result": lambda url: block(
        type="tool_result", content=[{"type": "document", "source": {"url": url}}]
    ),
    "chat image": lambda url: block(type="image_url", image_url={"url": url}),
    "file": lambda url: {"input": [{"content": [{"type": "input_file", "file_url": url}]}]},
    "remote server": lambda url: {"mcp_servers": [{"type": "url", "url": url}]},
    "remote tool": lambda url: {"tools": [{"type": "mcp", "server_url": url}]},
    "gemini file": lambda url: {"contents": [{"parts": [{"file_data": {"file_uri": url}}]}]},
    "webhook": lambda url: {"webhook_config": {"uris": [url]}},
    "fetch tool": lambda url: {
        "tools": [{"type": "web_fetch_20250910", "allowed_domains": [url.split("/")[2]]}]
    },
}


@pytest.mark.parametrize("shape", FETCHES.values(), ids=FETCHES)
async def test_a_provider_may_contact_only_what_the_policy_allows(shape):
    async with model_api() as bench:
        reasons = [
            (await post(bench, "/v1/messages", {**CLAUDE, **shape(url)})).reason for url in (OUT, OPEN)
        ]
        assert (reasons, len(bench.requests)) == (["provider_fetch", None], 1)


BODIES = {
    "any host": ({"tools": [{"type": "web_fetch_20250910"}]}, "provider_fetch"),
    "gemini's": ({"tools": [{"urlContext": {}}]}, "provider_fetch"),
    "a backslash": (FETCHES["image"]("https://open.example.test\\@out.example.test/"), "provider_fetch"),
    "its own host's other port": (FETCHES["image"](f"http://{HOST}:9200/"), "provider_fetch"),
    "a variable": ({"prompt": {"variables": {"results": {"image_url": OUT}}}}, "provider_fetch"),
    "a variable's text": ({"prompt": {"variables": {"url": OUT}}}, None),
    "text": (block(type="text", text=OUT), None),
    "a tool's input": (block(type="tool_use", input={"url": OUT}), None),
    "a schema": ({"tools": [{"name": "a", "input_schema": {"properties": {"url": {"default": OUT}}}}]}, None),
    "inline": (FETCHES["chat image"]("data:image/png;base64,AAAA"), None),
}


@pytest.mark.parametrize(("fields", "reason"), BODIES.values(), ids=BODIES)
async def test_only_what_the_provider_acts_on_is_a_fetch(fields, reason):
    async with model_api() as bench:
        assert (await post(bench, "/v1/messages", {**CLAUDE, **fields})).reason == reason


async def test_a_body_that_could_be_read_another_way_gets_that_verdict_or_a_refusal():
    body = json.dumps({**CLAUDE, **FETCHES["image"](OUT)}).encode()
    async with model_api() as bench:
        responses = [
            await post(bench, "/v1/messages", gzip.compress(body), {"Content-Encoding": "gzip"}),
            await post(bench, "/v1/messages", body, {"Content-Type": "image/png"}),
            await post(bench, "/v1/messages/batches", body, {"Content-Type": "image/png"}),
            await post(bench, "/v1/messages", body, {"Upgrade": "websocket"}),
            await post(bench, "/v1/messages", body[:-1] + b',"messages":[]}'),
        ]
        assert [each.reason for each in responses] == [*["provider_fetch"] * 4, "bad_request"]


CHAT = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
RESPONSE = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 100}
GEMINI = {"promptTokenCount": 1000, "candidatesTokenCount": 60, "thoughtsTokenCount": 40}
STARTED = {"type": "message_start", "message": {"usage": {"input_tokens": 1000, "output_tokens": 1}}}
ENDED = {"type": "message_delta", "usage": {"output_tokens": 100}}
USAGES = {
    "anthropic": (
        "/v1/messages",
        "claude-sonnet-4-5",
        {"usage": {"input_tokens": 1000, "output_tokens": 100}},
        0.0045,
    ),
    "anthropic stream": ("/v1/messages", "claude-sonnet-4-5", events(STARTED, ENDED), 0.0045),
    "openai": ("/v1/chat/completions", "gpt-4o", {"usage": CHAT}, 0.0035),
    "openai stream": (
        "/v1/responses",
        "gpt-4o",
        events({"type": "response.completed", "response": {"usage": RESPONSE}}),
        0.0035,
    ),
    "gemini": ("/v1beta/models/gemini-2.5-flash:generateContent", None, {"usageMetadata": GEMINI}, 0.00055),
    "gemini stream": (
        "/v1beta/models/gemini-2.5-flash:streamGenerateContent",
        None,
        events({"usageMetadata": GEMINI}),
        0.00055,
    ),
    "openrouter": ("/api/v1/chat/completions", "openai/gpt-4o", {"usage": {**CHAT, "cost": 0.25}}, 0.25),
}


@pytest.mark.parametrize("case", USAGES)
async def test_a_row_says_what_was_used(case):
    path, model, reply, cost = USAGES[case]
    async with model_api(case.split()[0]) as bench:
        answering(bench, reply, SSE if "stream" in case else JSON)
        await post(bench, path, {"model": model})
        row = await bench.row()
        assert (row["model"], row["tokens"]) == (model or "gemini-2.5-flash", {"input": 1000, "output": 100})
        assert (row["cost_usd"], row.get("estimated")) == (pytest.approx(cost), None)


async def test_a_chat_that_asks_for_no_usage_is_counted_and_sees_none_and_no_event_is_held():
    first, got_first = events({"choices": [{"delta": {}}], "usage": None}), trio.Event()

    async def handler(peer):
        bench.requests.append(await peer.next_request())
        await peer.send(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        for part in (first, events({"choices": [], "usage": CHAT}, "[DONE]"), b""):
            await peer.send(b"%x\r\n%b\r\n" % (len(part), part))
            await got_first.wait()

    async with model_api("openai") as bench:
        bench.handler, peer, body = handler, await bench.http1(), '{"model": "gpt-4o", "stream": true}'
        await peer.send(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        await peer.until(first)
        got_first.set()
        assert b"prompt_tokens" not in await peer.until(b"[DONE]")
        assert json.loads(bench.requests[0].body)["stream_options"] == {"include_usage": True}
        assert (await bench.row())["tokens"] == {"input": 1000, "output": 100}


@pytest.mark.parametrize(
    ("limits", "path", "fields", "reason"),
    [
        ({"models": "claude-sonnet-*"}, "/v1/messages", {}, None),
        ({"models": "claude-haiku-*"}, "/v1/messages", {}, "model_refused"),
        (
            {"models": "claude-sonnet-*"},
            "/v1/messages",
            {"tools": [{"type": "advisor_1", "model": "claude-opus-4-1"}]},
            "model_refused",
        ),
        ({"budget": {"usd": 1}}, "/v1/messages", {"model": "unheard-of"}, "model_refused"),
        ({"budget": {"tokens": 9999}}, "/v1/messages", {"model": "unheard-of"}, None),
        ({"budget": {"usd": 1}}, "/v1/messages/batches", {}, "model_refused"),
        ({"budget": {"usd": 1}}, "/v1/messages/count_tokens", {}, None),
    ],
)
async def test_only_what_can_be_told_and_counted_runs_under_a_limit(limits, path, fields, reason):
    async with model_api(**limits) as bench:
        assert (await post(bench, path, {**CLAUDE, **fields})).reason == reason


@pytest.mark.parametrize("manner", ["in turn", "at once", "with no usage", "abandoned"])
async def test_a_budget_is_passed_by_one_request_at_most(manner):
    async def handler(peer):
        if not (request := await peer.next_request()).complete:
            return
        bench.requests.append(request)
        await trio.sleep(0.05)
        if manner == "abandoned":
            await peer.send(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 999\r\n\r\n"
                + events(STARTED)
            )
        else:
            await peer.respond(json.dumps({} if manner == "with no usage" else USED).encode(), JSON)

    async def call():
        async with turn:
            reasons.append((await post(bench, "/v1/messages", {**CLAUDE, "system": "a" * 1000})).reason)

    reasons, turn = [], trio.Semaphore(1 if manner == "in turn" else 20)
    async with model_api(budget={"usd": 0.05}) as bench:
        bench.handler = handler
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(call)
        assert (len(bench.requests), reasons.count("budget_spent")) == (3, 17)
        assert 0.05 <= sum(row.get("cost_usd", 0) for row in await bench.rows(20)) < 0.07


async def test_a_sandboxs_budget_counts_a_host_that_no_one_named_as_a_model_api():
    async with gateway() as bench:
        await bench.handle.set_policy(replace(bench.handle.policy, budget=Budget(0.001)), bench.environ)
        answering(bench, USED)
        assert [(await post(bench, "/v1/messages", CLAUDE)).reason for _ in range(2)] == [
            None,
            "budget_spent",
        ]


async def test_what_the_provider_refuses_costs_nothing():
    async with model_api(budget={"usd": 0.001}) as bench:
        bench.replies_with(b"HTTP/1.1 529 Busy\r\nContent-Length: 0\r\n\r\n")
        assert [(await post(bench, "/v1/messages", CLAUDE)).status for _ in range(3)] == [529] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"generate": False},
        {"max_output_tokens": 1},
        {"maxTokens": 1},
        {"generationConfig": {"maxOutputTokens": 1}},
    ],
)
def test_a_limit_that_the_route_would_ignore_is_none(fields):
    assert read_call(fields, 10, "/v1/chat/completions", "tokens").most_output is None


@pytest.mark.parametrize(
    "fields",
    [
        {"fileData": {"fileUri": "files/a"}},
        {"inlineData": {}},
        {"prompt": {"id": "a"}},
        {"tools": [{"googleSearch": {}}]},
    ],
)
def test_the_size_of_a_request_does_not_bound_its_media(fields):
    assert (read_call(fields, 10, "/v1/responses", "tokens").most_input or 10**9) > 10**6


async def test_an_error_about_another_message_gives_nothing_back():
    async def handler(peer):
        accept = generate_accept_token((await peer.next_request()).headers["sec-websocket-key"].encode())
        await peer.send(
            b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Accept: %b\r\n\r\n"
            % accept
        )
        frames, count = FrameProtocol(client=False, extensions=[]), 0
        while count < 2:
            frames.receive_bytes(await peer.receive())
            count += len(list(frames.received_frames()))
        await peer.send(frames.send_data('{"type": "error", "about": "the ping"}'))
        await peer.until_closed()

    async with model_api("openai", budget={"usd": 0.01}) as bench:
        bench.handler, peer, frames = handler, await bench.http1(), FrameProtocol(client=True, extensions=[])
        head = f"Host: {HOST}\r\nAuthorization: Bearer {bench.placeholder}\r\nUpgrade: websocket\r\nConnection: upgrade"
        await peer.send(
            f"GET /v1/responses HTTP/1.1\r\n{head}\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
        )
        await peer.until(b"\r\n\r\n")
        create = '{"type": "response.create", "model": "gpt-4o"}'
        await peer.send(frames.send_data(create) + frames.send_data('{"type": "ping"}'))
        await peer.until(b"the ping")
        await peer.send(frames.send_data(create))
        assert b"budget_spent" in await peer.until_closed()
