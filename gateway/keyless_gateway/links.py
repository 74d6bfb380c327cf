"""Remembers where one sandbox's responses have pointed. Whether that allows a request is for `admit` to say."""

import hashlib
import re
from collections import OrderedDict
from urllib.parse import quote

from keyless_gateway import limits
from keyless_gateway.admission.facts import Link
from keyless_policies.decide import Request
from keyless_policies.readings import as_sent

_PACKAGE_FILE = re.compile(r"(/[\w+!%-][\w.+!%-]*)+\.(whl|tar\.gz|tar\.bz2|tgz|zip)(\.metadata)?")
_ESCAPE = re.compile(r"%([0-9a-fA-F]{2})")
_UNRESERVED = re.compile(r"[\w.~-]", re.ASCII)


class Links:
    def __init__(self) -> None:
        self._links: OrderedDict[bytes, Link] = OrderedDict()

    def keep(self, target: Request, link: Link) -> None:
        """With no path, the target stands for any package file on its host."""
        self._links[key := _key(target, target.path)] = link
        self._links.move_to_end(key)
        if len(self._links) > limits.LINKS:
            self._links.popitem(last=False)

    def to(self, request: Request) -> tuple[Link, ...]:
        if not self._links:
            return ()
        path = as_sent(request.path)
        is_package = _PACKAGE_FILE.fullmatch(path) and not re.search("%2[ef]|%5c", path, re.IGNORECASE)
        keys = (_key(request, each) for each in ((request.path, "") if is_package else (request.path,)))
        return tuple(self._links[key] for key in keys if key in self._links)


def _key(request: Request, target: str) -> bytes:
    """Clients spell a URL anew, in ways that RFC 3986 says change nothing."""

    def respelt(escape: re.Match[str]) -> str:
        return character if _UNRESERVED.match(character := chr(int(escape[1], 16))) else escape[0].upper()

    target = _ESCAPE.sub(
        respelt, quote(target.removesuffix("?"), "%!$&()*+,/:;=?@", errors="surrogateescape")
    )
    return hashlib.sha256(f"{request.tls} {request.host} {request.port} {target}".encode()).digest()
