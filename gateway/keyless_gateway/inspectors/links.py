"""Finds where a response points, for rules that `follow`."""

import re
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urljoin, urlsplit

from keyless_gateway.admission.facts import Link
from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Reply, Watcher
from keyless_policies.decide import Request
from keyless_policies.errors import PolicyError
from keyless_policies.readings import as_sent

# As in the HTML and JSON forms of a Python index. Text that a publisher wrote has its quotes escaped.
_LINK = re.compile(rb'(?:href=|"url"\s{0,3}:\s{0,3})"(https?://[^/"\\ ]{1,260}/|[./])')
_LONGEST_LINK = 300


class _Links(Inspector):
    name = "follow"

    def wants_response(self, case: Case) -> frozenset[str]:
        return case.decision.follow

    def watcher(self, wanted: frozenset[str], reply: Reply) -> Watcher | None:
        status, headers, tail = reply.head.status_code, reply.head.headers, b""
        if "redirects" in wanted and status // 100 == 3 and "location" in headers:
            _keep(reply, headers["location"], "redirects")

        def read_index(piece: bytes) -> None:
            nonlocal tail
            for start in set(_LINK.findall(text := tail + piece)):
                _keep(reply, start.decode("latin-1"), "links")
            tail = text[-_LONGEST_LINK:]

        is_index = status == 200 and re.search("html|json", headers.get("content-type", ""))
        return read_index if "links" in wanted and is_index else None


def _keep(reply: Reply, reference: str, kind: str) -> None:
    """A redirect opens its one URL, and a link any package file on its host, which an empty path stands for."""
    request = reply.grant.request
    first = reply.grant.link or Link(replace(request, path=as_sent(request.path), facts=()), kind, False)
    with suppress(PolicyError, ValueError):
        target = Request.from_url("GET", url := urljoin(request.url, reference))
        path = f"{target.path}?{urlsplit(url).query}" if kind == "redirects" else ""
        reply.keep_link(replace(target, path=path), first._replace(private=reply.is_private))


LINKS = _Links()
