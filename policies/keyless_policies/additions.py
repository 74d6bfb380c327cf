"""Rules added to a policy that is already loaded."""

from collections.abc import Iterable
from dataclasses import replace

from keyless_policies import yamlfile
from keyless_policies.conditions import LIMITS
from keyless_policies.coverage import displaced_by, overlap
from keyless_policies.editing import RuleData, data_of
from keyless_policies.errors import PolicyError
from keyless_policies.load import parse_rule
from keyless_policies.model import Policy, Rule

type Addition = tuple[str | None, RuleData]  # after the secret that it binds, or None for an allow rule


def from_advice(under: str, rule: str) -> Addition:
    """As a refusal gives it: `under` is `allow`, or a key such as `secrets.NAME.to`."""
    name = under.removeprefix("secrets.").rpartition(".")[0].replace(".capture", ".tokens")
    return name or None, yamlfile.parse(rule.encode(), "the rule")[0]


def allowing(policy: Policy, rule: RuleData) -> list[Addition]:
    """With the rules that keep all that was allowed so."""
    rules = _beside_its_limits(policy, parse_rule(rule)) or [rule]
    displaced = dict.fromkeys(other for each in rules for other in displaced_by(policy, parse_rule(each)))
    return [(None, each) for each in (*rules, *map(data_of, displaced))]


def _beside_its_limits(policy: Policy, rule: Rule) -> list[RuleData]:
    """One more branch or tool is allowed where the others are, and not on all of its host."""
    keys = dict(rule.conditions).keys() & {*LIMITS}
    others = (*policy.allow, *(each for secret in policy.secrets.values() for each in secret.to))
    limiting = [each for each in others if keys & dict(each.conditions).keys() and overlap(each, rule)]
    narrowed = (replace(rule, methods=rule.methods or each.methods, paths=each.paths) for each in limiting)
    return [] if rule.paths else list(map(data_of, dict.fromkeys(narrowed)))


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
