"""How a value is written in each place that it can be swapped into."""

import html
import json
from collections.abc import Callable, Collection
from urllib.parse import quote_from_bytes

type Escape = Callable[[bytes], bytes]


def for_path(value: bytes) -> bytes:
    return quote_from_bytes(value, ":@").encode()


def for_query(value: bytes) -> bytes:
    return quote_from_bytes(value, "").encode()


def for_json(value: bytes) -> bytes:
    return json.dumps(value.decode())[1:-1].encode()


def for_xml(value: bytes) -> bytes:
    return html.escape(value.decode()).encode()


# The vault applies no other, and scrubs each of these that a secret has opted in to.
BY_PLACE: dict[str, tuple[Escape, ...]] = {
    "header": (bytes,),
    "path": (for_path,),
    "query": (for_query,),
    "body": (bytes, for_json, for_query, for_xml),
    "websocket": (bytes, for_json),
}


def forms_of(value: bytes, places: Collection[str]) -> list[bytes]:
    return list(
        dict.fromkeys([value, *(escape(value) for place in sorted(places) for escape in BY_PLACE[place])])
    )


def for_content(content_type: str, content: bytes) -> Escape:
    """Clients such as curl call any body a form, so JSON is also known by how it starts."""
    kind = content_type.partition(";")[0].strip().lower()
    if "json" in kind or content[:100].lstrip().startswith((b"{", b"[")):
        return for_json
    return for_query if "urlencoded" in kind else for_xml if kind.endswith("xml") else bytes
