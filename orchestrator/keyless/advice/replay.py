"""Judges recorded requests again, under another policy."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from ipaddress import ip_address

from keyless_gateway.audit.filters import names_in
from keyless_gateway.audit.reader import Row
from keyless_policies.decide import Decision, Judge, Request, deny
from keyless_policies.editing import inline, rule_data
from keyless_policies.hosts import format_authority
from keyless_policies.model import Policy
from keyless_policies.readings import as_sent
from keyless_policies.reasons import Reason

# Other refusals are not the policy's doing, or rest on headers, which are not recorded.
_BY_RULES = {
    Reason.NOT_ALLOWED,
    Reason.DENIED_BY_RULE,
    Reason.AMBIGUOUS_PATH,
    Reason.SECRET_MISDIRECTED,
    Reason.PRIVATE_ADDRESS,
    Reason.NOT_HTTP,
}


def request_of(row: Row) -> Request:
    return Request(
        row["host"], row["port"] or 0, row["method"] or "", row["path"] or "/", bool(row.get("tls", True))
    )


def changed_verdicts(policy: Policy, rows: Iterable[Row]) -> Iterator[tuple[Row, Decision]]:
    judge_for = cache(lambda phase: Judge(policy, phase))
    follows = bool(policy.registries) or any(rule.follow for rule in policy.allow)
    registries = {registry.origin for registry in policy.registries}
    for row in rows:
        if row["kind"] == "dns" or (row["verdict"] == "deny" and row["reason"] not in _BY_RULES):
            continue
        decision = _decide(judge_for(row["phase"]), row)
        found_at_run_time = row["rule"] in registries or (follows and row["reason"] == Reason.ALLOWED_BY_LINK)
        if decision.verdict != row["verdict"] and not (
            found_at_run_time and decision.reason is Reason.NOT_ALLOWED
        ):
            yield row, decision


def _decide(judge: Judge, row: Row) -> Decision:
    request = request_of(row)
    decision = judge.decide(request) if row["method"] else judge.decide_tunnel(request.host, request.port)
    decision = decision or deny(Reason.NOT_ALLOWED, "It has to be HTTP.")
    if not decision.allowed:
        return decision
    for name in names_in(row):
        if name not in decision.secrets:
            return deny(Reason.SECRET_MISDIRECTED, f"{name} is not bound to it.")
    if judge.policy.upstream.route(request.host, request.port):
        return decision
    if row["reason"] == Reason.PRIVATE_ADDRESS and not decision.private:
        return deny(Reason.PRIVATE_ADDRESS, "It is still private.")
    with suppress(ValueError):
        return judge.vet(request, decision, ip_address(row.get("address") or "")) or decision
    return decision


def rule_that_would_allow(row: Row) -> str | None:
    """As YAML. None where no allow rule would help."""
    if row["kind"] == "dns" or row["reason"] not in (
        Reason.NOT_ALLOWED,
        Reason.PRIVATE_ADDRESS,
        Reason.NOT_HTTP,
    ):
        return None
    if "no rule can open" in (row.get("message") or ""):
        return None
    host, private = format_authority(row["host"], row["port"] or 443), row["reason"] == Reason.PRIVATE_ADDRESS
    if row["method"]:
        return inline(
            rule_data(
                host, methods=[row["method"].upper()], paths=[as_sent(row["path"] or "/")], private=private
            )
        )
    return inline(rule_data(f"{row['host']}:{row['port']}", protocol=row["kind"], private=private))
