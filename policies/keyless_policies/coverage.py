"""How rules relate to each other, for finding the ones that can never take effect."""

from collections.abc import Iterator
from dataclasses import replace

from keyless_policies.apis import reaches_a_model
from keyless_policies.conditions import LIMITS
from keyless_policies.errors import PolicyError
from keyless_policies.model import Policy, Rule


def check_bindings(policy: Policy) -> None:
    """Refuse a secret bound to requests that the policy never lets through."""
    if policy.mode == "none":
        return
    for secret in policy.secrets.values():
        is_counted = any(map(reaches_a_model, secret.to)) or any(
            rule.api and overlap(rule, each) for rule in policy.allow for each in secret.to
        )
        if (secret.models or secret.budget) and secret.variables and not is_counted:
            raise PolicyError(
                f"{secret.origin}: {secret.name} has `models` or a `budget`, and no model API among its hosts. "
                "Say which one a host speaks, as in `api: openai`"
            )
        for binding in secret.to:
            problem = f"{binding.origin}: {secret.name} is bound to {binding.describe()}, but"
            if denial := next((rule for rule in policy.deny if covers(rule, binding)), None):
                raise PolicyError(
                    f"{problem} the deny rule at {denial.origin} refuses all of that. Remove one."
                )
            for tunnel in (rule for rule in policy.allow if rule.protocol != "http"):
                if overlap(tunnel, binding) and tunnel.host.covers_hosts_of(binding.host):
                    raise PolicyError(
                        f"{problem} the rule at {tunnel.origin} carries that unread, as {tunnel.protocol}. Remove one."
                    )
            narrowing = [
                r for r in policy.allow if r.protocol == "http" and r.host.covers_hosts_of(binding.host)
            ]
            if (
                policy.mode == "allowlist"
                and narrowing
                and not any(overlap(r, binding) for r in (*policy.allow, *policy.ask))
            ):
                raise PolicyError(
                    f"{problem} the rule at {narrowing[0].origin} narrows that host to other requests, "
                    "and a binding never widens it. Add an allow rule for the binding, or remove it."
                )


def displaced_by(policy: Policy, rule: Rule) -> list[Rule]:
    """The first allow rule for a host stops its secrets' own rules from allowing anything. These stand in for them."""
    named = [each for each in policy.allow if each.protocol == "http"]
    displaced: dict[Rule, None] = {}
    for binding in (
        each for secret in policy.secrets.values() for each in secret.to if rule.protocol == "http"
    ):
        if not rule.host.covers_hosts_of(binding.host) and binding.host.covers_hosts_of(rule.host):
            binding = replace(binding, host=rule.host.on_ports_of(binding.host))
        if (
            rule.host.covers_hosts_of(binding.host)
            and not (
                covers(rule, binding) and rule.private >= binding.private and rule.follow >= binding.follow
            )
            and not any(other.host.covers_hosts_of(binding.host) for other in named)
        ):
            displaced[replace(binding, limit=None)] = None  # the binding goes on counting its secret's uses
    return list(displaced)


def caveats(policy: Policy, added: Rule) -> Iterator[str]:
    """What an added allow rule does not change."""
    if policy.mode == "none":
        yield "nothing is allowed yet, as the mode is none"
    for kind, rules in (("deny", policy.deny), ("ask", policy.ask)):
        yield from (
            f"the {kind} rule at {each.origin} still wins where it matches"
            for each in rules
            if overlap(each, added)
        )
    for rule in (each for each in policy.allow if overlap(each, added)):
        for key in dict(rule.conditions).keys() & {*LIMITS} - dict(added.conditions).keys():
            yield f"the `{key}` of the rule at {rule.origin} still applies: add to it with --{key.removesuffix('s')}"


def covers(outer: Rule, inner: Rule) -> bool:
    """Whether the outer rule matches every request that the inner one does."""
    return (
        outer.host.covers_hosts_of(inner.host)
        and _includes(outer.host.ports, inner.host.ports)
        and _includes(outer.methods, inner.methods)
        and all(_includes(values, dict(inner.conditions).get(key)) for key, values in outer.conditions)
        and (
            outer.paths is None
            or any(path.text == "/**" for path in outer.paths)
            or (inner.paths is not None and all(any(o.covers(i) for o in outer.paths) for i in inner.paths))
        )
    )


def overlap(one: Rule, other: Rule) -> bool:
    """Whether some request matches both rules."""
    return (
        (one.host.covers_hosts_of(other.host) or other.host.covers_hosts_of(one.host))
        and _meet(one.host.ports, other.host.ports)
        and _meet(one.methods, other.methods)
        and (not one.paths or not other.paths or any(a.overlaps(b) for a in one.paths for b in other.paths))
    )


def _includes[T](outer: frozenset[T] | None, inner: frozenset[T] | None) -> bool:
    return outer is None or (inner is not None and inner <= outer)


def _meet[T](one: frozenset[T] | None, other: frozenset[T] | None) -> bool:
    return one is None or other is None or bool(one & other)
