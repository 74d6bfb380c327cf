"""Rules added to a policy that is already loaded."""

from collections.abc import Iterable
from dataclasses import replace

from keyless_policies.coverage import displaced_by
from keyless_policies.editing import RuleData, data_of
from keyless_policies.errors import PolicyError
from keyless_policies.load import parse_rule
from keyless_policies.model import Policy

type Addition = tuple[str | None, RuleData]  # after the secret that it binds, or None for an allow rule


def allowing(policy: Policy, rule: RuleData) -> list[Addition]:
    """With the rules that keep all that was allowed so."""
    return [(None, each) for each in (rule, *map(data_of, displaced_by(policy, parse_rule(rule))))]


def with_additions(policy: Policy, additions: Iterable[Addition], origin: str = "rule") -> Policy:
    allow, secrets = policy.allow, dict(policy.secrets)
    for name, data in additions:
        rule = replace(parse_rule(data), origin=origin)
        if name is None:
            allow += (rule,)
        elif name in secrets and secrets[name].to_key:
            secrets[name] = replace(secrets[name], to=(*secrets[name].to, rule))
        else:
            raise PolicyError(f"the top file cannot bind {name}")
    return replace(policy, allow=allow, secrets=secrets)
