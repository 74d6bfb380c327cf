"""Rules that are valid, and probably not what their author meant."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from keyless_policies.conditions import LIMITS
from keyless_policies.coverage import covers, overlap
from keyless_policies.host_ports import idle_rules
from keyless_policies.model import Policy, Rule


def find_warnings(policy: Policy) -> Iterator[str]:
    for rule, problem in (*_rule_problems(policy), *_binding_problems(policy)):
        if not rule.origin.startswith("preset "):
            yield f"{rule.origin}: {problem}"
    ports = policy.sandbox.get("host_port")
    yield from idle_rules(policy, cast(list[int], ports.value) if ports else ())


def _rule_problems(policy: Policy) -> Iterator[tuple[Rule, str]]:
    for rule in policy.allow:
        if policy.mode == "none":
            yield rule, f"allow {rule.describe()} never matches, as the mode is none"
        elif denial := next((other for other in policy.deny if covers(other, rule)), None):
            yield rule, f"allow {rule.describe()} never matches: the deny rule at {denial.origin} wins"
    for rule in policy.ask:
        if denial := next((other for other in policy.deny if covers(other, rule)), None):
            yield rule, f"ask {rule.describe()} never asks: the deny rule at {denial.origin} wins"
    for kind, rules in (("allow", policy.allow), ("deny", policy.deny)):
        for rule, wider in _shadowed(kind, rules):
            yield (
                rule,
                f"{kind} {rule.describe()} is shadowed by the rule at {wider.origin}, which matches all that it does",
            )
    open_rules = [
        *policy.allow,
        *policy.ask,
        *(rule for secret in policy.secrets.values() for rule in secret.to),
    ]
    if policy.mode == "allowlist" and not policy.registries and not any(rule.follow for rule in open_rules):
        for rule in policy.deny:
            if (
                rule.host.name
                and not (rule.quiet or rule.status)
                and not any(overlap(rule, each) for each in open_rules)
            ):
                yield rule, f"deny {rule.describe()} never matches a request that would otherwise be allowed"


def _shadowed(kind: str, rules: Sequence[Rule]) -> Iterator[tuple[Rule, Rule]]:
    by_name = defaultdict(list)
    for position, rule in enumerate(rules):
        by_name[rule.host.name].append((position, rule))
    for position, rule in enumerate(rules):
        labels = (rule.host.name or "").split(".")
        names = [".".join(labels[start:]) or None for start in range(len(labels))]
        for other_position, other in (each for name in names for each in by_name.get(name, ())):
            adds_nothing = (
                other.protocol == rule.protocol
                and not (
                    rule.limit or rule.api or (kind == "allow" and dict(rule.conditions).keys() & {*LIMITS})
                )
                and other.private >= rule.private
                and other.follow >= rule.follow
                and other.withhold >= rule.withhold
                and not (rule.quiet or rule.status)
            )
            if (
                adds_nothing
                and covers(other, rule)
                and (other_position < position or not covers(rule, other))
            ):
                yield rule, other
                break


def _binding_problems(policy: Policy) -> Iterator[tuple[Rule, str]]:
    for secret in policy.secrets.values():
        for rule in secret.to:
            start = f"{secret.name} is bound more widely than it needs"
            narrowing = [each for each in policy.allow if each.host.covers_hosts_of(rule.host)]
            narrow = rule.methods or rule.paths or not all(each.methods or each.paths for each in narrowing)
            if rule.host.below:
                yield (
                    rule,
                    f"{start}: whoever has a name under {rule.host.text} can be sent it. Name its hosts",
                )
            elif rule.host.ports is None:
                yield rule, f"{start}: name the ports of {rule.host.text}"
            elif narrowing and not narrow:
                yield rule, f"{start}: give it the methods and paths of the rule at {narrowing[0].origin}"
