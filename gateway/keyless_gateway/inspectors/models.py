"""Reads a request to a model API: its models, what it has the provider fetch, and the most that it can use."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import unquote

from keyless_gateway import limits
from keyless_gateway.admission.actions import paths_of
from keyless_gateway.admission.facts import Facts, Fetch, ModelCall
from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.fetches import found_in, plain_key
from keyless_gateway.inspectors.seam import Inspector, Submission, parse_json, unreadable
from keyless_gateway.prices import tiers_in

if TYPE_CHECKING:
    from mitmproxy.http import Request as Head

type _Cost = Literal["none", "tokens", "unknown"]

_FREE = re.compile(r"(/count[_-]tokens|:countTokens|/input_tokens|/moderations|/cancel)/?\Z")
_EMBEDDING = re.compile(r"(/embeddings|:embedContent|:batchEmbedContents)/?\Z")
_ANSWERING = re.compile(
    r"(/v\d\w*/messages|/completions|/responses|/responses/compact|/interactions|:(streamG|g)enerateContent"
    r"|/model/.+/(invoke|invoke-with-response-stream|converse|converse-stream))/?\Z"
)
_IN_THE_PATH = re.compile(r"/(?:models|tunedModels)/([^/]+):\w+/?\Z|/model/(.+)/[a-z-]+/?\Z")
_NO_JSON = re.compile(r"multipart/|audio/|image/|video/|application/(octet-stream|pdf)")
_UPLOADS = re.compile(r"/(files|uploads|audio|images|videos|skills)(/|\Z)")
# By the end of a route. A provider may ignore any other key.
_OUTPUT_LIMITS = {
    ("/messages", "/invoke", "/invoke-with-response-stream"): ["max_tokens"],
    ("/completions",): ["max_tokens", "max_completion_tokens"],
    ("/responses",): ["max_output_tokens"],
    ("enerateContent", "/interactions"): [
        f"{outer}.{inner}"
        for outer in ("generationConfig", "generation_config")
        for inner in ("maxOutputTokens", "max_output_tokens")
    ],
    ("/converse", "/converse-stream"): ["inferenceConfig.maxTokens"],
}
_ANY_LENGTH = 10**9
_MOST_MODEL_CHARACTERS = 300
_MOST_ANSWERS = 10_000


def read_call(request: Any, size: int, path: str, cost: _Cost) -> ModelCall:
    if not isinstance(request, dict):
        raise unreadable("its body is not a JSON object")
    found, top = found_in(request), _by_plain_key(request)
    if "agent" in top or "environment" in top:  # Google's agents browse
        found.fetches[Fetch("anywhere", "an agent or its environment")] = None
    in_path = [unquote(match[1] or match[2])] if (match := _IN_THE_PATH.search(path)) else []
    first = [top["model"]] if isinstance(top.get("model"), str) else []
    models = tuple(dict.fromkeys(each.removeprefix("models/") for each in (*in_path, *first, *found.models)))
    if any(len(each) > _MOST_MODEL_CHARACTERS for each in models):
        raise unreadable(f"it names a model of over {_MOST_MODEL_CHARACTERS} characters")
    settings = [
        top,
        *(_by_plain_key(top[key]) for key in ("generationconfig", "inferenceconfig") if key in top),
    ]
    most_outputs = [_count(each) for each in _output_limits(request, path) if each is not None]
    counts = [
        _count(each[key]) or _MOST_ANSWERS
        for each in settings
        for key in ("n", "bestof", "candidatecount")
        if key in each
    ]
    prompts = len(top["prompt"]) if isinstance(top.get("prompt"), list) else 1
    gives_none = bool(_EMBEDDING.search(path))
    options = request.get("stream_options")
    return ModelCall(
        cost,
        models,
        tuple(found.fetches),
        # No token of text is shorter than a byte.
        None
        if found.adds_input or (found.has_media and gives_none)
        else _ANY_LENGTH
        if found.has_media
        else size,
        0 if gives_none else max(most_outputs) if most_outputs and all(most_outputs) else None,
        max(counts, default=1) * max(prompts, 1),
        tuple(tiers_in(request).items()),
        path.endswith("/completions")
        and request.get("stream") is True
        and not (isinstance(options, dict) and options.get("include_usage") is True),
    )


def read_message(message: bytes, socket: ModelCall) -> ModelCall:
    """One from the client, on a WebSocket."""
    request = parse_json(message)
    call = read_call(request, len(message), "/responses", "tokens")
    call = replace(call, most_output=0) if request.get("generate") is False else call
    kinds = {str(value) for key, value in request.items() if plain_key(key[:100]) == "type"}
    is_control = kinds and kinds <= {"response.cancel", "ping"}
    return call if socket.cost != "unknown" and not is_control else replace(call, cost=socket.cost)


def asking_for_usage(body: bytes) -> bytes:
    """Of a stream of chat."""
    if b"stream_options" not in body:
        return body.rstrip()[:-1] + b',"stream_options":{"include_usage":true}}'
    request = parse_json(body)
    options = request["stream_options"] if isinstance(request.get("stream_options"), dict) else {}
    return json.dumps({**request, "stream_options": {**options, "include_usage": True}}).encode()


def _output_limits(request: dict[str, Any], path: str) -> Iterator[object]:
    for ends, places in _OUTPUT_LIMITS.items():
        for place in places if path.rstrip("/").endswith(ends) else ():
            outer, _, key = place.rpartition(".")
            holder = request.get(outer) if outer else request
            yield holder.get(key) if isinstance(holder, dict) else None


def _by_plain_key(fields: Any) -> dict[str, Any]:
    given = (
        {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else {}
    )
    if len(plain := {plain_key(key[:100]): value for key, value in given.items()}) < len(given):
        raise unreadable("it has one key in two spellings")
    return plain


def _count(value: object) -> int:
    """0 if it is no number that a provider would take as it stands."""
    return value if type(value) is int and 0 < value < 10**9 else 0


def _cost_at(path: str) -> _Cost:
    return (
        "none"
        if _FREE.search(path)
        else "tokens"
        if _ANSWERING.search(path) or _EMBEDDING.search(path)
        else "unknown"
    )


def _route(case: Case) -> tuple[str, _Cost]:
    """Where readings of the path differ in what they would be, nothing is known."""
    paths = sorted(paths_of(case.request))
    kinds = {(_cost_at(path), (match := _IN_THE_PATH.search(path)) and unquote(match[0])) for path in paths}
    return paths[0], kinds.pop()[0] if len(kinds) == 1 else "unknown"


class _ModelCalls(Inspector):
    name = "call"
    judges = True
    most_bytes = limits.MODEL_BODY_BYTES

    def wants_request(self, case: Case) -> bool:
        facts = case.facts
        return bool(case.api) and (
            facts.has_body or facts.is_upgrade or "POST" in (case.request.method, *facts.overrides)
        )

    def needs_body(self, case: Case, head: "Head") -> bool:
        """An upload is left to stream."""
        is_binary = _NO_JSON.match(case.facts.content_type)
        return not all(
            (path.startswith("/upload/") or (is_binary and _UPLOADS.search(path)))
            and _cost_at(path) == "unknown"
            for path in paths_of(case.request)
        )

    def facts_from(self, case: Case, submission: Submission, facts: Facts) -> Facts:
        path, cost = _route(case)
        names = [name.lstrip("$") for name, _ in submission.query] + [
            name.lower() for name in submission.head.headers
        ]
        if {"fields", "x-goog-fieldmask"} & {
            *names
        }:  # they would leave part of the usage out of the response
            cost = "unknown"
        if facts.is_upgrade:
            call = ModelCall("none" if cost == "tokens" and path.endswith("/responses") else "unknown")
        elif not submission.plain or (cost == "unknown" and b"{" not in submission.plain):
            call = ModelCall(cost)
        else:
            call = read_call(submission.as_json(), len(submission.plain), path, cost)
        is_signed = any(case.snapshot.secrets[name].signs for name in case.carried)
        return replace(
            self.with_found(facts, frozenset()),
            call=replace(call, hides_usage=call.hides_usage and not is_signed and case.api != "openrouter"),
        )

    def row_fields(self, named: frozenset[str] | None, facts: Facts) -> dict[str, object]:
        return {"model": facts.call.models[0]} if facts.call and facts.call.models else {}


MODEL_CALLS = _ModelCalls()
