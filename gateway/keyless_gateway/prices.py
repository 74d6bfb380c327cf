"""Tokens and dollars, from the prices that genai-prices ships. Nothing is fetched."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from keyless_gateway import limits
from keyless_gateway.admission.facts import ModelCall

if TYPE_CHECKING:
    from genai_prices import Usage
    from genai_prices.types import ModelInfo, Provider

_PROVIDERS = {"gemini": "google", "bedrock": "aws"}
# By a key that only that shape of usage has: whose shape it is, its name there, and where it lies.
_SHAPES = {
    "promptTokenCount": ("google", "default", "usageMetadata"),
    "inputTokens": ("aws", "default", "usage"),
    "completion_tokens": ("openai", "chat", "usage"),
    "prompt_tokens": ("openai", "embeddings", "usage"),
    "input_tokens_details": ("openai", "responses", "usage"),
    "input_tokens": ("anthropic", "default", "usage"),
}
_TIERS = {"service_tier": "service_tier", "serviceTier": "service_tier", "speed": "speed"}


class Spent(NamedTuple):
    input: int = 0
    output: int = 0
    usd: float | None = 0  # None if a model has no known price

    def plus(self, other: "Spent") -> "Spent":
        usd = None if self.usd is None or other.usd is None else self.usd + other.usd
        return Spent(self.input + other.input, self.output + other.output, usd)


@lru_cache(maxsize=1)
def providers() -> dict[str, "Provider"]:
    """The first call takes a fifth of a second."""
    from genai_prices.data_snapshot import get_snapshot

    return {provider.id: provider for provider in get_snapshot().providers}


def tiers_in(fields: Mapping[str, Any]) -> dict[str, str]:
    """The settings that change the price, of a request or of its usage."""
    return {
        name: fields[key][:40].lower() for key, name in _TIERS.items() if isinstance(fields.get(key), str)
    }


def is_known(api: str, model: str) -> bool:
    return _find(api, model) is not None


def most(api: str, call: ModelCall, known_input: int | None = None) -> Spent:
    """At the dearest of its models, with all its input written to a cache."""
    from genai_prices import Usage

    windows = [found[1].context_window for model in call.models if (found := _find(api, model))]
    window = max(filter(None, windows), default=limits.USUAL_CONTEXT_TOKENS)
    given = (
        window
        if call.most_input is None
        else min(call.most_input, window if call.most_output != 0 else call.most_input)
    )
    tokens_in = given if known_input is None else known_input
    tokens_out = (
        limits.USUAL_OUTPUT_TOKENS if call.most_output is None else min(call.most_output, window)
    ) * call.answers
    usage = Usage(input_tokens=tokens_in, cache_write_tokens=tokens_in, output_tokens=tokens_out)
    costs = [_cost(api, model, usage, dict(call.tier)) for model in call.models]
    return Spent(tokens_in, tokens_out, None if None in costs else max(filter(None, costs), default=0))


def reported(api: str, models: tuple[str, ...], usage: Mapping[str, Any]) -> Spent | None:
    """`models` are names for the one that answered, the best first. None if the usage makes no sense."""
    rounds = usage.get("iterations")  # those of an adviser, or of compaction, are not in the totals
    total = Spent()
    try:
        for part in rounds if isinstance(rounds, list) and rounds else [usage]:
            counted, names = _usage(part), (str(part.get("model")), *models)
            costs = (_cost(api, name, counted, tiers_in(usage)) for name in names)
            usd = next((cost for cost in costs if cost is not None), None)
            total = total.plus(Spent(int(counted.input_tokens), int(counted.output_tokens), usd))
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError):
        return None
    billed = usage.get("cost") if api == "openrouter" and not usage.get("is_byok") else None
    return total._replace(usd=billed) if isinstance(billed, int | float) and 0 <= billed < math.inf else total


def _usage(usage: Mapping[str, Any]) -> "Usage":
    from genai_prices import Usage

    if "total_input_tokens" in usage:  # Google's interactions
        tokens_in, tokens_out = (
            sum(usage.get(f"total_{kind}_tokens", 0) for kind in kinds)
            for kinds in (("input", "tool_use"), ("output", "thought"))
        )
        return Usage(
            input_tokens=tokens_in,
            output_tokens=tokens_out,
            cache_read_tokens=usage.get("total_cached_tokens"),
        )
    provider, flavor, root = _SHAPES[next((key for key in _SHAPES if key in usage), "")]
    counted = providers()[provider].extract_usage(
        {root: usage, "model": "", "modelVersion": ""}, api_flavor=flavor
    )[1]
    if flavor == "chat":  # Google leaves thinking out of the completion's count
        counted.output_tokens = max(
            counted.output_tokens, usage.get("total_tokens", 0) - counted.input_tokens
        )
    return counted


def _cost(api: str, model: str, usage: "Usage", tier: Mapping[str, Any]) -> float | None:
    if not (found := _find(api, model)):
        return None
    return float(found[1].calc_price(usage, found[0], price_context=tier).total_price)


@lru_cache(maxsize=512)
def _find(api: str, model: str) -> tuple["Provider", "ModelInfo"] | None:
    """A base URL may serve another provider's models."""
    known, name = providers(), model.lower()
    others = [each for each in known.values() if each.model_match and each.model_match.is_match(name)]
    for provider in [known[_PROVIDERS.get(api, api)], *others[: api != "openrouter"]]:
        with suppress(LookupError):
            if found := provider.find_model(name, all_providers=list(known.values())):
                return provider, found
    return None
