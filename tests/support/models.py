"""Mocks of three model APIs. Each demands the real key, asks for one shell command, and then says it is done."""

import base64
import gzip
import json
import struct
import zlib

from tests.support import aws
from tests.support.api import replying
from tests.support.pki import KEY

HOSTS = (
    "api.anthropic.com",
    "api.openai.com",
    "generativelanguage.googleapis.com",
    "*.eu-west-1.amazonaws.com",
)
DONE = "The-work-is-done."
VARIABLES = {
    "claude-code": "ANTHROPIC_API_KEY",
    "codex": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
    "opencode": "ANTHROPIC_API_KEY",
}


class Models:
    def __init__(self, command):
        self.command = command
        self.tool = "bash"
        self.bodies = []

    async def __call__(self, scope, receive, send):
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        keys = [
            headers.get(name, "").removeprefix("Bearer ")
            for name in ("authorization", "x-api-key", "x-goog-api-key")
        ]
        is_signed = keys[0].startswith("AWS4")
        if not (KEY in keys or is_signed):
            return await replying(b"{}", 401)(scope, receive, send)
        if scope["type"] == "websocket":
            return await self._socket(receive, send)
        body = b""
        while (message := await receive()).get("more_body"):
            body += message["body"]
        body += message.get("body", b"")
        url = f"https://{headers['host']}{scope['raw_path'].decode()}?{scope['query_string'].decode()}"
        if is_signed and not aws.verifies(scope["method"], url, headers, body):
            return await replying(b"{}", 403)(scope, receive, send)
        if scope["method"] == "GET":
            return await replying(b"{}", content_type="application/json")(scope, receive, send)
        request = json.loads(
            gzip.decompress(body) if headers.get("content-encoding") == "gzip" else body or "{}"
        )
        self.bodies.append(request)
        if scope["path"].endswith(":generateContent"):
            choice = json.dumps(
                {
                    "complexity_reasoning": "simple",
                    "complexity_score": 1,
                    "reasoning": "",
                    "model_choice": "flash",
                }
            )
            return await replying(
                json.dumps(candidate({"text": choice})).encode(), content_type="application/json"
            )(scope, receive, send)
        if scope["path"].startswith("/model/"):
            events = self._anthropic({**request, "model": scope["path"].split("/")[2]})
            body, kind = b"".join(map(amazon_event, events)), "application/vnd.amazon.eventstream"
            return await replying(body, content_type=kind)(scope, receive, send)
        speak = {"messages": self._anthropic, "responses": self._openai}.get(
            scope["path"].rpartition("/")[2], self._gemini
        )
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"text/event-stream")],
            }
        )
        for event in speak(request):
            name = f"event: {event['type']}\n" if "type" in event else ""
            await send(
                {
                    "type": "http.response.body",
                    "body": f"{name}data: {json.dumps(event)}\n\n".encode(),
                    "more_body": True,
                }
            )
        await send({"type": "http.response.body"})

    async def _socket(self, receive, send):
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] != "websocket.disconnect":
            if message.get("text"):
                self.bodies.append(request := json.loads(message["text"]))
                for event in self._openai(request):
                    await send({"type": "websocket.send", "text": json.dumps(event)})

    def _anthropic(self, request):
        name = next(
            (tool["name"] for tool in request.get("tools", ()) if tool["name"].lower() == self.tool), None
        )
        calls = name and '"tool_result"' not in json.dumps(request["messages"])
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {
            "id": f"msg_{len(self.bodies)}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": [],
            "usage": usage,
        }
        block = (
            {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}
            if calls
            else {"type": "text", "text": ""}
        )
        arguments = json.dumps({"command": self.command, "description": "work"})
        delta = (
            {"type": "input_json_delta", "partial_json": arguments}
            if calls
            else {"type": "text_delta", "text": DONE}
        )
        yield {"type": "message_start", "message": message}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "content_block_stop", "index": 0}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use" if calls else "end_turn"},
            "usage": usage,
        }
        yield {"type": "message_stop"}

    def _openai(self, request):
        response = {"id": f"resp_{len(self.bodies)}"}
        yield {"type": "response.created", "response": response}
        if request.get("generate") is not False:
            if any(item.get("type") == "custom_tool_call_output" for item in request["input"]):
                item = {
                    "type": "message",
                    "role": "assistant",
                    "id": "msg_1",
                    "content": [{"type": "output_text", "text": DONE}],
                }
            else:
                script = f"await tools.exec_command({json.dumps({'cmd': self.command})})"
                item = {"type": "custom_tool_call", "call_id": "call_1", "name": "exec", "input": script}
            yield {"type": "response.output_item.done", "item": item}
        usage = {
            "input_tokens": 1,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": 1,
            "total_tokens": 2,
        }
        yield {"type": "response.completed", "response": {**response, "usage": usage}}

    def _gemini(self, request):
        call = {"functionCall": {"name": "run_shell_command", "args": {"command": self.command}}}
        yield candidate({"text": DONE} if "functionResponse" in json.dumps(request["contents"]) else call)


def amazon_event(event):
    names = {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}
    head = b"".join(
        struct.pack(f"!B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
        for k, v in names.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    start = struct.pack("!II", 16 + len(head) + len(payload), len(head))
    message = start + zlib.crc32(start).to_bytes(4) + head + payload
    return message + zlib.crc32(message).to_bytes(4)


def candidate(part):
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
