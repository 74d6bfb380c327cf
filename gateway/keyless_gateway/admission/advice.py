"""The rules that would allow a refused request. Only rules that were tried, and did, are offered."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from keyless_gateway.admission.facts import Facts
from keyless_gateway.admission.grants import Grant
from keyless_gateway.admission.snapshot import Snapshot
from keyless_gateway.admission.verdict import admit, carried_by
from keyless_policies.additions import Addition, allowing, with_additions
from keyless_policies.coverage import check_bindings
from keyless_policies.decide import Decision, Judge, Request
from keyless_policies.editing import inline, rule_data
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import HostPattern, format_host
from keyless_policies.model import Policy
from keyless_policies.readings import as_sent
from keyless_policies.reasons import Reason

_LACKS_A_RULE = (Reason.NOT_ALLOWED, Reason.PRIVATE_ADDRESS, Reason.NOT_HTTP)
_BEYOND_RULES = (Reason.DENIED_BY_RULE, Reason.ISSUES_CREDENTIALS)
_PLAIN_SEGMENT = re.compile(r"(?!\.\.?$)[\w.~@:+,=-]+", re.ASCII)
_PREFIX_CHARACTERS = 300


def advised(snapshot: Snapshot, request: Request, facts: Facts, refused: Decision) -> Decision:
    """The refusal, with what would allow the request, or with the word that no rule can."""
    if refused.reason not in (*_LACKS_A_RULE, *_BEYOND_RULES):
        return refused
    policy = snapshot.policy
    shapes = _shapes(snapshot, request, facts) if refused.reason in _LACKS_A_RULE else ()
    additions = next(
        filter(None, (_additions(snapshot, request, facts, refused, each) for each in shapes)), []
    )
    if not additions:
        why = " while the mode is none" if policy.mode == "none" else ""
        return replace(refused, message=f"{refused.message} No added rule can allow it{why}.")
    if policy.fixed_by and any(name is None for name, _ in additions):
        return replace(refused, message=f"{refused.message} No added rule can allow it: {policy.fixed_by}.")
    advice = tuple(
        ("allow" if name is None else policy.secrets[name].to_key or "", inline(rule))
        for name, rule in additions
    )
    match additions:
        case [(None, str(host))]:
            fix = f"pass --allow {host}, or add {json.dumps(host)} under `allow`"
        case _:
            fix = ", and ".join(f"add {rule} under `{key}`" for key, rule in advice)
    if any(name for name, _ in additions):
        fix += ". Check first that it returns no other credential"
    return replace(refused, message=f"{refused.message} To allow it, {fix}.", advice=advice)


def _shapes(snapshot: Snapshot, request: Request, facts: Facts) -> Iterator[dict[str, Any]]:
    """Rules that match the request, the best first."""
    host = request.authority
    if not request.method:
        yield {
            "host": f"{format_host(request.host)}:{request.port}",
            "protocol": "tls" if request.tls else "tcp",
        }
        return
    rules = snapshot.judge.rules_for(request.host, request.port)
    others = [*rules.allow, *(rule for _, rule in rules.bindings)]
    wide = {"host": host, "withhold": sorted({field for rule in others for field in rule.withhold})}
    if any(rule.methods or rule.paths for rule in others):
        path, narrow = as_sent(request.path), {**wide, "methods": [request.method, *facts.overrides]}
        yield {**narrow, "paths": [re.sub(r"\*+", "*", path)]}
        start = takewhile(_PLAIN_SEGMENT.fullmatch, path[:_PREFIX_CHARACTERS].split("/")[1:-1])
        yield {**narrow, "paths": ["/".join(["", *start, "**"])]}
        yield narrow
    yield wide


def _additions(
    snapshot: Snapshot, request: Request, facts: Facts, refused: Decision, shape: dict[str, Any]
) -> list[Addition] | None:
    """Each refusal says what is lacking next, until there is none."""
    carried, additions = carried_by(snapshot, facts), list[Addition]()
    first = snapshot, request, facts, refused
    with suppress(PolicyError):
        for _ in range(len(carried) + 2):
            rule = rule_data(**shape)
            stands_in = snapshot.judge.rules_for(request.host, request.port).bindings_allow
            if name := min(refused.secrets or (carried if stands_in else ()), default=None):
                step: list[Addition] = [(name, rule)]
            else:
                step = allowing(snapshot.policy, rule)
            additions += step
            snapshot = replace(
                snapshot, judge=Judge(_with(snapshot.policy, step, request), snapshot.judge.phase)
            )
            if isinstance(verdict := admit(snapshot, request, facts), Grant):
                return additions
            if (refused := verdict.decision).reason not in _LACKS_A_RULE:
                break
            if refused.reason is Reason.PRIVATE_ADDRESS and "private" not in shape:
                return _additions(*first, {**shape, "private": True})
    return None


def _with(policy: Policy, additions: list[Addition], request: Request) -> Policy:
    """Raises PolicyError, unless the policy would load with them."""
    policy = with_additions(policy, additions)

    def is_near(pattern: HostPattern) -> bool:
        return pattern.matches_host(request.host)

    # The rest was valid before, and checking all of a large policy would take long.
    near = {
        name: replace(each, to=tuple(r for r in each.to if is_near(r.host)))
        for name, each in policy.secrets.items()
    }
    check_bindings(replace(policy, secrets=near))
    return policy
