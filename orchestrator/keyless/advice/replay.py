"""Judges recorded requests again, under another policy."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from ipaddress import ip_address

from keyless.advice.judging import facts_of, verdict_on
from keyless_gateway import SENT, Facts, Row, Sighting, Snapshot, names_in
from keyless_policies.decide import Decision, Request
from keyless_policies.host_ports import HOST_PORT_ORIGIN
from keyless_policies.model import Policy
from keyless_policies.reasons import Reason

# Other refusals are not the policy's doing, or rest on headers, which are not recorded.
_BY_RULES = {
    Reason.NOT_ALLOWED,
    Reason.DENIED_BY_RULE,
    Reason.AMBIGUOUS_PATH,
    Reason.SECRET_MISDIRECTED,
    Reason.PRIVATE_ADDRESS,
    Reason.NOT_HTTP,
    Reason.PUSH_REFUSED,
    Reason.TOOL_REFUSED,
    Reason.MODEL_REFUSED,
    Reason.DECLINED,
    Reason.UNANSWERED,
}
_ASKED = (Reason.ALLOWED_BY_ANSWER, Reason.DECLINED, Reason.UNANSWERED)


def request_of(row: Row) -> Request:
    tls = bool(row.get("tls", row["kind"] != "tcp"))
    return Request(row["host"], row["port"] or 0, row["method"] or "", row["path"] or "/", tls)


def refs_of(row: Row) -> list[str]:
    return [str(each) for each in row.get("refs") or () if " " not in str(each)]


def is_policys(row: Row) -> bool:
    """Whether it is traffic that a policy's rules, and not an option, decide."""
    return row["kind"] not in ("dns", "published") and row["rule"] != HOST_PORT_ORIGIN


def changed_verdicts(policy: Policy, rows: Iterable[Row]) -> Iterator[tuple[Row, Decision]]:
    snapshot_for = cache(partial(Snapshot.of, policy))
    follows = bool(policy.registries) or any(rule.follow for rule in policy.allow)
    registries = {registry.origin for registry in policy.registries}
    for row in rows:
        if not is_policys(row) or (row["verdict"] == "deny" and row["reason"] not in _BY_RULES):
            continue
        decision = verdict_on(snapshot_for(row["phase"]), request_of(row), _facts_of(row))
        before = "ask" if row["reason"] in _ASKED else row["verdict"]
        found_at_run_time = row["rule"] in registries or (follows and row["reason"] == Reason.ALLOWED_BY_LINK)
        is_still_refused = row["verdict"] == decision.verdict == "deny"
        if (
            decision.verdict != before
            and not is_still_refused
            and not (found_at_run_time and decision.reason is Reason.NOT_ALLOWED)
        ):
            yield {**row, "verdict": before}, decision


def _facts_of(row: Row) -> Facts:
    facts = facts_of(refs_of(row), (row.get("tool") or "").split(), row.get("model"))
    found = ((key, frozenset(map(str, row[key]))) for key in ("lfs", "graphql", "mutations") if row.get(key))
    facts = replace(
        facts,
        sightings=tuple(Sighting(str(name), SENT) for name in names_in(row)),
        found=(*facts.found, *found),
        push_capabilities=frozenset(["push-options"] if row.get("push_options") else []),
        is_private=row["reason"] == Reason.PRIVATE_ADDRESS,
    )
    with suppress(ValueError):
        return replace(facts, addresses=(ip_address(row.get("address") or ""),))
    return facts
