"""Which hosts are model APIs, and what `--ask` and `--budget` add to a policy."""

import re
from dataclasses import replace

from keyless_policies.model import Budget, Policy, Rule
from keyless_policies.options import SandboxOptions

_KNOWN = re.compile(
    r"(?P<anthropic>api\.anthropic\.com)|(?P<openai>(\w+\.)?api\.openai\.com)"
    r"|(?P<gemini>generativelanguage\.googleapis\.com)|(?P<openrouter>(\w+\.)?openrouter\.ai)"
    r"|(?P<bedrock>bedrock-runtime(-fips)?\.[\w-]+\.amazonaws\.com)"
)


def known_api(host: str) -> str | None:
    return match.lastgroup if (match := _KNOWN.fullmatch(host)) else None


def reaches_a_model(rule: Rule) -> bool:
    name = rule.host.name or ""
    return rule.api != "none" and bool(rule.api or known_api(name) or rule.host.below)


def with_controls(policy: Policy, options: SandboxOptions) -> Policy:
    if not options.ask and options.budget is None:
        return policy
    return replace(
        policy, asks_the_rest=options.ask, budget=None if options.budget is None else Budget(options.budget)
    )
