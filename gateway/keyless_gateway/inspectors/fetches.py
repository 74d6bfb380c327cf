"""Finds, in a model request, whatever would have its provider contact a host, and the models that it names.

One walk serves every provider, as they copy each other's shapes. Any key that holds a URL counts, unless it lies where the
providers' API references have only the caller's own data, or a record of what was done earlier.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from keyless_gateway.admission.facts import Fetch
from keyless_gateway.inspectors.seam import unreadable

# Keys are compared in lower case and without underscores, as Google takes both spellings.
_CALLERS_OWN = {
    *(
        "inputschema",
        "outputschema",
        "schema",
        "jsonschema",
        "responseschema",
        "responsejsonschema",
        "inputexamples",
    ),
    *(
        "function",
        "functiondeclarations",
        "args",
        "arguments",
        "json",
        "responseformat",
        "metadata",
        "partmetadata",
    ),
    *("clientmetadata", "headers", "cachecontrol", "citations", "annotations", "action", "results", "tabs"),
    *("statechanges", "toolcall", "toolresponse", "tooluse", "env"),
}
_URLS = {
    "url",
    "uri",
    "uris",
    "imageurl",
    "fileurl",
    "audiourl",
    "videourl",
    "fileuri",
    "filedata",
    "gcsuri",
    "endpoint",
}
_ANYWHERE = {"urlcontext", "connectorid", "tunnelid"}
_DOMAINS, _MODELS = "alloweddomains", {"model", "models", "analysismodels"}
# With these, the provider has input that the request does not hold.
_HELD_THERE = {
    "previousresponseid",
    "previousinteractionid",
    "previousmessageid",
    "conversation",
    "cachedcontent",
    "fileid",
    "googlesearch",
    "googlemaps",
    "codeexecution",
    "filesearch",
}
_MEDIA = {
    "inlinedata",
    "mediatype",
    "mimetype",
    "inputaudio",
    "bytes",
}  # its tokens do not follow from its size
_OF_INTEREST = {
    *_MEDIA,
    "prompt",
    *_URLS,
    *_ANYWHERE,
    *_MODELS,
    *_HELD_THERE,
    "type",
    "serverurl",
    "networkpolicy",
    "id",
}
_RECORDS = {"web_search_result", "web_fetch_result", "image_generation_call", "code_interpreter_call"}
_SERVERS = {"mcpservers", "streamablehttptransport", "webhookconfig"}
_FETCH_TOOL = re.compile(r"(openrouter:)?(web[_-]fetch(_\d+)?|browser_use|url_context|agent_toolset_\d+)")
_SERVER_TOOL = re.compile(
    r"openrouter:.*|(web_search|file_search|code_\w+|advisor|mcp|item_reference|google_\w+)(_\w+)?"
)
_NO_URL = re.compile(r"data:|files/[\w-]+\Z|[\w+/-][A-Za-z0-9+/=_\r\n-]*\Z|\Z")
_MOST_FOUND = 1000


@dataclass
class Found:
    fetches: dict[Fetch, None] = field(default_factory=dict)
    models: dict[str, None] = field(default_factory=dict)
    adds_input: bool = False
    has_media: bool = False


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    return key.casefold().replace("_", "")


def found_in(request: dict[str, Any]) -> Found:
    found, pending = Found(), list[tuple[dict[str, Any] | list[Any], str]]([(request, "")])
    for node, place in pending:
        if isinstance(node, list):
            pending += [(each, place) for each in node if type(each) in (dict, list)]
            continue
        for key, value in node.items():
            if (name := plain_key(key) if len(key) < 100 else "") in _CALLERS_OWN or value is None:
                continue
            if name in _OF_INTEREST and (name not in ("type", "id") or "_" not in key):
                _note(found, node, place, name, value)
            if name == "variables" and isinstance(value, dict):  # their names are the caller's own
                pending.append((list(value.values()), name))
            elif type(value) in (dict, list) and not _is_callers_own(node, place, name, value):
                pending.append((value, name or "?"))
    if len(found.fetches) + len(found.models) > _MOST_FOUND:
        raise unreadable(f"it names over {_MOST_FOUND} URLs and models")
    return found


def _is_callers_own(node: dict[str, Any], place: str, name: str, value: object) -> bool:
    if name == "input":  # of a tool's call
        return place == "content" and isinstance(value, dict)
    if name == "parameters":  # a function's schema, or the settings of one of OpenRouter's tools
        return node.get("type") == "function" or ("type" not in node and place == "functions")
    if name == "result":
        return isinstance(value, dict) or node.get("type") != "function_result"
    return name == "response" and place == "functionresponse"


def _note(found: Found, node: dict[str, Any], place: str, name: str, value: Any) -> None:
    if name in ("type", "id"):
        if name == "type" or place == "plugins":
            kind = _kind_of(value) if isinstance(value, str) and len(value) < 100 else ""
            found.adds_input |= bool(kind)
            if kind == "fetch":
                _note_domains(
                    found, node.get("parameters", node) if value.startswith("openrouter:") else node, value
                )
    elif name in _HELD_THERE or name == "prompt":
        found.adds_input |= name != "prompt" or isinstance(value, dict)
    elif name in _MEDIA:
        found.has_media = True
    elif name in _MODELS:
        found.models |= dict.fromkeys(_texts(value))
    elif name in _ANYWHERE:
        found.fetches[Fetch("anywhere", name)] = None
    elif name == "networkpolicy":
        if not (isinstance(value, dict) and value.get("type") == "disabled"):
            _note_domains(found, value, "a container's network")
    elif not (
        name == "url" and place not in _URLS and str(node.get("type")) in _RECORDS and place not in _SERVERS
    ):
        found.has_media = True
        is_server = name == "serverurl" or place in _SERVERS or node.get("type") == "mcp_server"
        for url in (each for each in _texts(value) if is_server or not _NO_URL.match(each)):
            found.fetches[Fetch("server" if is_server else "url", url)], found.adds_input = None, True


@lru_cache(maxsize=256)
def _kind_of(kind: str) -> str:
    kind = kind.strip().lower()
    return "fetch" if _FETCH_TOOL.fullmatch(kind) else "server" if _SERVER_TOOL.fullmatch(kind) else ""


def _note_domains(found: Found, settings: Any, what: str) -> None:
    """Google's tool has no such setting, and may ignore one."""
    keys = [key for key in settings if plain_key(key[:100]) == _DOMAINS] if isinstance(settings, dict) else []
    domains = (
        settings["allowed_domains"]
        if keys == ["allowed_domains"] and "url_context" not in what.lower()
        else None
    )
    if isinstance(domains, list) and domains and all(isinstance(each, str) for each in domains):
        found.fetches |= dict.fromkeys(Fetch("domain", each) for each in domains)
    else:
        found.fetches[Fetch("anywhere", what)] = None


def _texts(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
