"""Checks the sandbox's AWS signature, and names the call if it is one that issues credentials."""

import json
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Submission, pairs_in, unreadable
from keyless_gateway.secrets.sigv4 import Signature
from keyless_policies.decide import Request
from keyless_policies.readings import as_sent, readings_of

if TYPE_CHECKING:
    from mitmproxy.http import Request as Head

_PRESIGNED = re.compile(r"[?&](X-Amz-Credential|AWSAccessKeyId)=", re.IGNORECASE)
_WORD = re.compile(r"[a-z0-9]+")
_MOST_NAMES = 100


def is_presigned(request: Request) -> bool:
    return bool(_PRESIGNED.search(unquote(request.path)))


@cache
def _issuers() -> dict[str, dict[str, list[str]]]:
    """By signing name, each operation with its REST routes. scripts/aws_issuers.py derives them."""
    return dict(json.loads(Path(__file__).with_name("aws_issuers.json").read_bytes()))


class _AwsCalls(Inspector):
    name = "aws"

    def wants_request(self, case: Case) -> bool:
        return any(case.snapshot.secrets[name].signs for name in case.carried)

    def needs_body(self, case: Case, head: "Head") -> bool:
        signature = Signature(head)
        return signature.needs_body or _may_name_it_in_the_body(_services(signature, case.request))

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        (secret,) = (name for name in case.carried if case.snapshot.secrets[name].signs)
        signature = Signature(submission.head)
        signature.verify(submission.placeholder_signer(secret, signature.scope), submission.body)
        if not (services := _services(signature, case.request)):
            return frozenset()
        paths = set(readings_of(as_sent(case.request.path)).values())
        methods, query = {case.request.method.upper(), *case.facts.overrides}, submission.query
        # AWS's front ends take more than one protocol, so every way of naming a call counts for every service.
        pairs = query + (pairs_in(submission.plain) if _may_name_it_in_the_body(services) else [])
        named = [value for name, value in pairs if name.strip().lower() in ("action", "operation")]
        named += submission.head.headers.get_all("x-amz-target")
        named += [path for path in paths if "/operation/" in path]
        if len(parts := ",".join(named).split(",", _MOST_NAMES)) > _MOST_NAMES:
            raise unreadable(f"it names over {_MOST_NAMES} actions")
        words = {word for part in parts for word in _WORD.findall(part[-1000:].lower())[-1:]}
        return frozenset(
            f"{service}:{operation}"
            for service in services
            for operation, routes in _issuers()[service].items()
            if operation.lower() in words or any(_is_route(route, methods, paths, query) for route in routes)
        )


def _services(signature: Signature, request: Request) -> list[str]:
    """A service may answer to more signing names than its model says. In S3's hosts, a label may be a bucket."""
    labels = [] if signature.service.startswith("s3") else request.host.replace("-fips", "").split(".")
    return [name for name in dict.fromkeys([signature.service, *labels]) if name in _issuers()]


def _may_name_it_in_the_body(services: list[str]) -> bool:
    return any(not routes for service in services for routes in _issuers()[service].values())


def _is_route(route: str, methods: set[str], paths: set[str], query: list[tuple[str, str]]) -> bool:
    method, pattern, keys = _parsed(route)
    return (
        method in methods
        and keys <= {name.lower() for name, _ in query}
        and any(map(pattern.fullmatch, paths))
    )


@cache
def _parsed(route: str) -> tuple[str, re.Pattern[str], frozenset[str]]:
    method, _, target = route.partition(" ")
    path, _, query = target.partition("?")
    parts = (
        "(/[^/]+)?"  # a bucket may be in the host's name instead
        if part == "{Bucket}"
        else "/.+"
        if part.endswith("+}")
        else "/" + "[^/]+".join(map(re.escape, re.split(r"\{[^}]*\}", part)))
        for part in filter(None, path.split("/"))
    )
    keys = frozenset(name.lower() for name, _ in pairs_in(query.encode()))
    return method, re.compile("".join(parts) + "/?", re.IGNORECASE), keys


AWS_CALLS = _AwsCalls()
