"""Whether a request may use its model, and have the provider contact other hosts."""

import re
from dataclasses import replace

from keyless_gateway import prices
from keyless_gateway.admission.facts import Fetch, ModelCall
from keyless_gateway.admission.grants import Case, Purse
from keyless_gateway.errors import refusal
from keyless_policies.decide import Judge, Request
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import is_public_suffix
from keyless_policies.paths import name_matches
from keyless_policies.reasons import Reason

SANDBOX = "the sandbox"

# Parsers disagree about a backslash, a user name and white space.
_PLAIN_URL = re.compile(r"(?i:https?://)?[\w.\[\]:-]+([/?#][^\s\\]*)?", re.ASCII)
_LONGEST_URL = 16_000
_ANY_PATH = "/any/path"


def check_call(case: Case) -> tuple[Purse, ...]:
    """Returns the budgets that it is charged to."""
    snapshot, request, call = case.snapshot, case.request, case.facts.call
    secrets = [snapshot.secrets[name] for name in case.carried]
    secrets += [
        snapshot.secrets[name] for name in sorted(case.swappable("websocket")) if case.facts.is_upgrade
    ]
    limited = [each for each in secrets if each.models or each.budget]
    if not case.api:
        for secret in limited if case.facts.has_body or case.facts.is_upgrade else ():
            message = f"{request} carries {secret.name}, whose use is limited, to what is no model API."
            raise refusal(
                Reason.MODEL_REFUSED,
                f"{message} Say which one it speaks, as in `api: openai`.",
                secret.origin,
            )
        return ()
    if not call:
        return ()
    for fetch in call.fetches:
        _check_fetch(snapshot.judge, request, fetch)
    purses = {Purse(each.name.partition(".")[0], each.budget, each.origin) for each in limited if each.budget}
    purses |= {Purse(SANDBOX, snapshot.policy.budget, "--budget")} if snapshot.policy.budget else set()
    for secret in (each for each in limited if each.models):
        _check_models(call, request, secret.name, secret.models or frozenset(), secret.origin)
    for purse in purses if call.cost != "none" else ():
        _check_countable(call, request, case.api, purse)
    return tuple(sorted(purses, key=lambda purse: purse.owner)) if call.cost == "tokens" else ()


def _check_models(
    call: ModelCall, request: Request, name: str, patterns: frozenset[str], origin: str
) -> None:
    allowed = f"{name} may be used only for {', '.join(sorted(patterns))}."
    for model in call.models:
        if not any(name_matches(each, model) for each in patterns):
            raise refusal(
                Reason.MODEL_REFUSED, f"{request} asks for the model {model}, and {allowed}", origin
            )
    if call.cost == "unknown" or (call.cost == "tokens" and not call.models):
        raise refusal(
            Reason.MODEL_REFUSED, f"Which model {request} would use cannot be told, and {allowed}", origin
        )


def _check_countable(call: ModelCall, request: Request, api: str, purse: Purse) -> None:
    if call.cost == "unknown":
        message = f"What {request} would cost cannot be counted, so it cannot run under the budget of {purse.owner}."
        raise refusal(Reason.MODEL_REFUSED, message, purse.origin)
    for model in (call.models or ("",)) if purse.budget.usd is not None else ():
        if not prices.is_known(api, model):
            what = f"The model {model} has no known price" if model else f"{request} names no model"
            message = f"{what}, so it cannot run under a budget in dollars. Choose another, or give a budget in `tokens`."
            raise refusal(Reason.MODEL_REFUSED, message, purse.origin)


def _check_fetch(judge: Judge, source: Request, fetch: Fetch) -> None:
    policy, start = judge.policy, f"{source} would have the provider"
    if fetch.kind == "anywhere":
        if (
            policy.mode != "public"
            or policy.ask
            or any(not rule.quiet and rule.host.name != source.host for rule in policy.deny)
        ):
            message = f"{start} contact any host, by {fetch.target[:100]}. Leave that out, or give it `allowed_domains`."
            raise refusal(Reason.PROVIDER_FETCH, message)
        return
    try:
        if len(fetch.target) > _LONGEST_URL or not _PLAIN_URL.fullmatch(fetch.target):
            raise PolicyError
        request = Request.from_url("POST" if fetch.kind == "server" else "GET", fetch.target)
    except PolicyError:
        raise refusal(Reason.PROVIDER_FETCH, f"{start} fetch what is no plain http or https URL.") from None
    is_own = (request.host, request.port, request.tls) == (source.host, source.port, source.tls)
    if fetch.kind == "url" and is_own and judge.decide(request).reason is not Reason.DENIED_BY_RULE:
        return  # one of its own files
    if fetch.kind == "domain":
        request = replace(request, path=request.path.rstrip("/") + _ANY_PATH)
    if not _is_open(judge, request, whole=fetch.kind == "domain"):
        message = f"{start} contact {request.authority}, which the policy does not open to that. To allow it, add a rule"
        raise refusal(Reason.PROVIDER_FETCH, f"{message} for all of it, as in --allow {request.authority}.")


def _is_open(judge: Judge, request: Request, *, whole: bool) -> bool:
    """Nothing that the provider sends is seen, so no rule may have a further say."""
    decision, policy = judge.decide(request), judge.policy
    if not decision.allowed or decision.unread or judge.asked_by(request) or (decision.protocol != "http"):
        return False
    # Providers take a domain to cover those below it.
    within = (rule.host for rule in (*policy.deny, *policy.ask) if whole and not rule.quiet)
    return not (whole and is_public_suffix(request.host)) and not any(
        each.matches_host(request.host) or f".{each.name}".endswith(f".{request.host}") for each in within
    )
