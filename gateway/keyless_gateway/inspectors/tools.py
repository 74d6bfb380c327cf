"""Names the tools that an MCP request calls, and takes those that may not be called out of listings."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from keyless_gateway import limits
from keyless_gateway.admission.actions import rules_about, unmet_limit
from keyless_gateway.admission.facts import UNREADABLE, Facts
from keyless_gateway.admission.grants import Case
from keyless_gateway.errors import Refusal
from keyless_gateway.inspectors.documents import Documents
from keyless_gateway.inspectors.seam import Editor, Inspector, Reply, Submission
from keyless_policies.conditions import TOOLS
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from mitmproxy.http import Headers, Request as Head

HEADERS = ("mcp-protocol-version", "mcp-session-id", "mcp-method")

_CALL = "tools/call"
_NAMED_BY = {_CALL: "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    ("tasks/get", "tasks/update", "tasks/cancel"), "taskId"
)
_NAME = re.compile(r"[!-~]{1,200}")
_ENCODED = re.compile(r"=\?base64\?(.*)\?=", re.IGNORECASE)
_LISTING = re.compile(rb'"tools"')
_OTHER_CHARSET = re.compile(r"""charset=(?!["']?utf-?8\b)""")
_MOST_MESSAGES = 100


def read_calls(body: Any, headers: "Headers") -> list[dict[str, Any]]:
    """The parameters of each call of a tool. Raises ValueError."""
    calls, messages = [], body if isinstance(body, list) else [body]
    if len(messages) > _MOST_MESSAGES:
        raise ValueError(f"it is a batch of over {_MOST_MESSAGES}")
    for message in messages:
        if not isinstance(message, dict) or "jsonrpc" not in message:
            raise ValueError("it is not JSON-RPC. If the host has other routes, give the rule `paths`")
        method, params = _field(message, "method"), _field(message, "params")
        if method is not None and not (isinstance(method, str) and _NAME.fullmatch(method)):
            raise ValueError("its method is not a plain name")
        if method != _CALL and (method or "").lower().strip("/") == _CALL:
            raise ValueError(f"its method is another spelling of {_CALL}")
        name = _field(params, _NAMED_BY[method]) if method in _NAMED_BY and isinstance(params, dict) else None
        if method == _CALL and not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError("it calls no tool by a plain name")
        _check_headers(headers, method, name, params.get("arguments") if method == _CALL else None)
        calls += [params] * (method == _CALL)
    return calls


def _field(fields: dict[str, Any], name: str) -> Any:
    """Go takes a key in any letter case, and some decoders without its underscores."""
    if any(
        key != name and key.casefold().replace("_", "").replace("-", "") == name.casefold() for key in fields
    ):
        raise ValueError(f"it has another spelling of `{name}`")
    return fields.get(name)


def _check_headers(headers: "Headers", method: str | None, name: object, arguments: object) -> None:
    """A server, or what stands before it, may act on a header in place of the body."""
    texts = cache(lambda: set(_texts_in(arguments)))
    for header, text in headers.items(multi=True):  # type: ignore[no-untyped-call]
        if not (header := header.lower().replace("_", "-")).startswith(
            ("mcp-method", "mcp-name", "mcp-param-")
        ):
            continue
        value = (
            base64.b64decode(match[1], validate=True).decode()
            if (match := _ENCODED.fullmatch(text))
            else text
        )
        named = {"mcp-method": method, "mcp-name": name}
        if not (value == named[header] if header in named else value in texts()):
            raise ValueError(f"its {header[:40]} header disagrees with its body")


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for each in value.values():
            yield from _texts_in(each)
    elif isinstance(value, str):
        yield value
    elif isinstance(value, int | float):
        yield from (json.dumps(value), json.dumps(value).removesuffix(".0"))


class _Tools(Inspector):
    name = TOOLS
    judges = True

    def wants_request(self, case: Case) -> bool:
        return super().wants_request(case) or (case.facts.is_mcp and case.facts.has_body)

    def needs_body(self, case: Case, head: "Head") -> bool:
        """With no rule about tools, it is read only to be recorded, and so is not refused for its length."""
        length = head.headers.get("content-length")
        return super().wants_request(case) or bool(length and int(length) <= limits.BODY_BYTES)

    def facts_from(self, case: Case, submission: Submission, facts: Facts) -> Facts:
        headers = submission.head.headers
        try:
            if facts.is_upgrade or _OTHER_CHARSET.search(facts.content_type):
                raise ValueError("tools can be judged only in plain HTTP requests, in UTF-8")
            if not facts.has_body:
                _check_headers(headers, None, None, None)
                return self.with_found(facts, frozenset())
            calls = read_calls(body := submission.as_json(), headers)
        except (ValueError, Refusal) as error:
            why = (
                "its body is not JSON, with each key given once"
                if isinstance(error, Refusal)
                else str(error)[:200]
            )
            return self.with_found(facts, frozenset({UNREADABLE + why}))
        number = body.get("id") if isinstance(body, dict) else None
        content = json.dumps([[call["name"], call.get("arguments")] for call in calls])
        return replace(
            self.with_found(facts, frozenset(call["name"] for call in calls)),
            rpc_id=number if isinstance(number, str | int) else None,
            content=hashlib.sha256(content.encode()).hexdigest(),
        )

    def row_fields(self, named: frozenset[str] | None, facts: Facts) -> dict[str, object]:
        tools = sorted(each for each in dict(facts.found)[TOOLS] if each[0] != UNREADABLE)
        return {"tool": " ".join(tools)} if tools else {}

    def wants_response(self, case: Case) -> frozenset[str]:
        return frozenset({TOOLS} if TOOLS in dict(case.facts.found) and rules_about(case, TOOLS) else ())

    def editor(self, wanted: frozenset[str], reply: Reply) -> Editor | None:
        judge, kind = reply.grant.snapshot.judge, reply.head.headers.get("content-type", "").lower()

        def may_be_called(tool: Any) -> bool:
            name = str(tool.get("name")) if isinstance(tool, dict) else ""
            call = replace(reply.grant.request, method="POST", facts=((TOOLS, frozenset({name})),))
            return judge.decide(call).reason is not Reason.DENIED_BY_RULE and not unmet_limit(
                judge, call, TOOLS, name
            )

        def filtered(message: Any) -> Any:
            if isinstance(message, list):
                return list(map(filtered, message))
            match message:
                case {"result": {"tools": list(tools)} as result}:
                    return {**message, "result": {**result, "tools": list(filter(may_be_called, tools))}}
            return message

        return Documents(kind, _LISTING, filtered) if "json" in kind or "event-stream" in kind else None


MCP_TOOLS = _Tools()
