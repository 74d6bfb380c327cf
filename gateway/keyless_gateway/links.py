"""Downloads that an allowed response pointed to, for rules that `follow`."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from keyless_gateway import limits
from keyless_gateway.errors import Refusal
from keyless_gateway.scrub.codings import Coding, coding_named
from keyless_policies.decide import Decision, Judge, Request
from keyless_policies.errors import PolicyError
from keyless_policies.readings import as_sent
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from mitmproxy.http import Response

# As in the HTML and JSON forms of a Python index. Text that a publisher wrote has its quotes escaped.
_LINK = re.compile(rb'(?:href=|"url"\s{0,3}:\s{0,3})"(https?://[^/"\\ ]{1,260}/|[./])')
_PACKAGE_FILE = re.compile(r"(/[\w+!%-][\w.+!%-]*)+\.(whl|tar\.gz|tar\.bz2|tgz|zip)(\.metadata)?")
_LONGEST_LINK = 300

type _Place = tuple[str, int, bool, str | None]  # with no path, it stands for any package file


class Links:
    def __init__(self) -> None:
        self._granted: OrderedDict[_Place, tuple[Request, Decision]] = OrderedDict()

    def decide(self, judge: Judge, request: Request) -> Decision:
        """The policy's own decision, unless no rule spoke and the request follows a link."""
        decision = judge.decide(request)
        if decision.reason is Reason.NOT_ALLOWED and self._granted and request.method in ("GET", "HEAD"):
            path = as_sent(request.path)
            is_package = _PACKAGE_FILE.fullmatch(path) and not re.search("%2[ef]|%5c", path, re.IGNORECASE)
            for place in (path, None) if is_package else (path,):
                source, granted = self._granted.get(
                    (request.host, request.port, request.tls, place), (None, None)
                )
                if source and granted and judge.decide(source).follow:  # the policy may have changed since
                    return granted
        return decision

    def watch(
        self, request: Request, decision: Decision, response: "Response", *, private: bool
    ) -> "LinkReader | None":
        """Takes note of a redirect. `private` says whether the response itself came from a private address."""
        granted = Decision(
            "allow", Reason.ALLOWED_BY_LINK, decision.rule, private=private, follow=frozenset({"redirects"})
        )
        source = self._source_of(request) if decision.reason is Reason.ALLOWED_BY_LINK else request
        if (
            "redirects" in decision.follow
            and response.status_code // 100 == 3
            and "location" in response.headers
        ):
            self.grant(request, response.headers["location"], source, granted, exact=True)
        content_type = response.headers.get("content-type", "")
        if (
            "links" in decision.follow
            and response.status_code == 200
            and re.search("html|json", content_type)
        ):
            with suppress(Refusal):
                return LinkReader(
                    self, request, granted, coding_named(response.headers.get("content-encoding", ""))
                )
        return None

    def grant(self, base: Request, url: str, source: Request, decision: Decision, *, exact: bool) -> None:
        with suppress(PolicyError, ValueError):
            linked = Request.from_url("GET", urljoin(base.url, url))
            place = (linked.host, linked.port, linked.tls, as_sent(linked.path) if exact else None)
            self._granted[place] = (replace(source, path=as_sent(source.path)), decision)
            self._granted.move_to_end(place)
            if len(self._granted) > limits.LINKS:
                self._granted.popitem(last=False)

    def _source_of(self, request: Request) -> Request:
        places = ((request.host, request.port, request.tls, path) for path in (as_sent(request.path), None))
        return next((self._granted[place][0] for place in places if place in self._granted), request)


class LinkReader:
    """Reads an index page on its way to the sandbox, and changes nothing in it."""

    def __init__(self, links: Links, request: Request, granted: Decision, coding: Coding | None) -> None:
        self._links = links
        self._request = request
        self._granted = granted
        self._coding = coding
        self._tail = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields nothing of use, after each bounded piece of work."""
        for plain in self._coding.decode(data) if self._coding else (data,):
            text = self._tail + plain
            for start in set(_LINK.findall(text)):
                self._links.grant(
                    self._request, start.decode("latin-1"), self._request, self._granted, exact=False
                )
            self._tail = text[-_LONGEST_LINK:]
            yield b""
