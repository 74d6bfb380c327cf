"""The one function that gives a verdict: for the gateway, `policy explain`, `policy test`, replay and advice."""

import re
from dataclasses import replace

from keyless_gateway.admission.actions import check_actions, other_spelling, paths_of
from keyless_gateway.admission.calls import check_call
from keyless_gateway.admission.facts import SENT, UNREADABLE, Facts, Link, Question, Sighting
from keyless_gateway.admission.grants import Case, Charge, Grant
from keyless_gateway.admission.snapshot import Snapshot, Way
from keyless_gateway.errors import Refusal, refusal
from keyless_gateway.inspectors import INSPECTORS
from keyless_gateway.inspectors.aws import AWS_CALLS, is_presigned
from keyless_gateway.inspectors.placeholders import BODY_SEARCH
from keyless_policies.conditions import MUTATIONS, PUSH, TOOLS
from keyless_policies.decide import Decision, Judge, Request, ambiguous, deny, on_private_network
from keyless_policies.model import Secret
from keyless_policies.reasons import Reason

_MODEL_ROUTE = re.compile(r"(/chat/completions|/v1/(messages|responses)|:(streamG|g)enerateContent)/?\Z")


def admit(snapshot: Snapshot, request: Request, facts: Facts) -> Grant | Refusal:
    """A request with no method stands for a connection that is not HTTP."""
    try:
        return _grant(snapshot, request, facts)
    except Refusal as refused:
        return refused


def counts(snapshot: Snapshot, sighting: Sighting) -> bool:
    """Whether a placeholder is an attempt to use its secret. If not, it is plain text."""
    if sighting.place == SENT:
        return True
    secret = snapshot.secrets[sighting.secret]
    if sighting.place == "header":
        return "header" in secret.places and sighting.header in secret.headers
    return sighting.place in ("path", "query") and (sighting.place in secret.places or secret.signs)


def carried_by(snapshot: Snapshot, facts: Facts) -> list[str]:
    return sorted({each.secret for each in facts.sightings if counts(snapshot, each)})


def _grant(snapshot: Snapshot, request: Request, facts: Facts) -> Grant:
    carried, way, found = carried_by(snapshot, facts), snapshot.way_to(request), dict(facts.found)
    request = replace(request, facts=facts.found) if found else request
    others = [
        _allowed(snapshot, replace(request, method=method), facts, carried, way)[0]
        for method in facts.overrides
    ]
    decision, link = _allowed(snapshot, request, facts, carried, way)
    for other in others:
        decision = replace(
            decision,
            secrets=decision.secrets & other.secrets,
            unsure_secrets=decision.unsure_secrets
            | other.unsure_secrets
            | (decision.secrets ^ other.secrets),
            limited=decision.limited | other.limited,
            withheld=decision.withheld | other.withheld,
            unread=decision.unread | other.unread,
        )
        if other.reason is Reason.ALLOWED_BY_ANSWER:
            decision = replace(decision, reason=other.reason, rule=other.rule)
    for call in found.get(AWS_CALLS.name, ()):
        message = f"{request} is {call}, which issues credentials. Make that call on the host, and broker its result."
        raise refusal(Reason.ISSUES_CREDENTIALS, message)
    case = Case(snapshot, request, facts, decision, tuple(carried), _api_of(snapshot.judge, request, facts))
    in_body = (Sighting(name, "body") for name in sorted(found.get(BODY_SEARCH.name, ())))
    swaps = tuple(
        each
        for each in (*facts.sightings, *in_body)
        if case.may_swap(each.secret, each.place) and (each.place != "header" or counts(snapshot, each))
    )
    if further := {each.secret for each in swaps}.difference(carried):
        case = replace(case, carried=tuple(sorted({*carried, *further})))
    check_actions(case)
    purses = check_call(case)
    return Grant(
        snapshot,
        request,
        facts,
        decision,
        case.carried,
        case.api,
        way,
        swaps,
        tuple(Charge(rule, name) for rule, name in decision.limited if name is None or name in case.carried),
        link,
        snapshot.is_scrubbed(request),
        tuple(each for each in INSPECTORS if each.name not in found and each.wants_request(case)),
        tuple((each, wanted) for each in INSPECTORS if (wanted := each.wants_response(case))),
        _question(case) if decision.reason is Reason.ALLOWED_BY_ANSWER else None,
        purses,
    )


def _api_of(judge: Judge, request: Request, facts: Facts) -> str | None:
    others = (judge.api_of(replace(request, method=method)) for method in facts.overrides)
    return judge.api_of(request) or next(filter(None, others), None) or _api_by_route(judge, request)


def _api_by_route(judge: Judge, request: Request) -> str | None:
    """A budget for all of a sandbox's model requests also counts a host that no one has said is a model API."""
    if not (judge.policy.budget and any(map(_MODEL_ROUTE.search, paths_of(request)))):
        return None
    rules = judge.rules_for(request.host, request.port)
    return (
        None
        if any(rule.api == "none" for rule in (*rules.allow, *(rule for _, rule in rules.bindings)))
        else "openai"
    )


def _question(case: Case) -> Question | None:
    request, facts, found = case.request, case.facts, dict(case.facts.found)
    secrets = {*case.carried, *(case.swappable("websocket") if facts.is_upgrade else ())}
    refs, tools = (
        tuple(each for each in sorted(found.get(key, ())) if each[0] != UNREADABLE) for key in (PUSH, TOOLS)
    )
    tools += tuple(f"mutation:{name[:100]}" for name in sorted(found.get(MUTATIONS, ())))
    method = " as ".join((request.method, *facts.overrides))
    asked = Question(
        method, request.host, request.port, request.path, tuple(sorted(secrets)), refs, tools, facts.content
    )
    return None if asked == facts.answered else asked


def _allowed(
    snapshot: Snapshot, request: Request, facts: Facts, carried: list[str], way: Way
) -> tuple[Decision, Link | None]:
    """Raises the refusal that says most."""
    judge = snapshot.judge
    decision, link = (
        _by_rules(judge, request, facts) if request.method else (_as_tunnel(judge, request), None)
    )
    if decision.reason is Reason.DENIED_BY_RULE or judge.policy.mode == "none":
        raise Refusal(decision)
    if judge.policy.ask or judge.policy.asks_the_rest:
        decision = _with_asking(judge, request, decision)
    bound = {secret.name: secret for secret, _ in judge.rules_for(request.host, request.port).bindings}
    for name in carried:
        _check_destination(snapshot, name, request, is_bound=name in bound)
    if not decision.allowed:
        raise Refusal(decision)
    for name in carried:
        _check_endpoint(bound[name], request, decision)
    for secret in bound.values():
        if secret.exclusive:
            _check_exclusive(snapshot, secret, request, facts)
    if not way.route:
        for address in facts.addresses:
            if denial := judge.vet(request, decision, address):
                raise Refusal(denial)
        if facts.is_private and not decision.private:
            raise Refusal(on_private_network(request, decision))
    return decision, link


def _by_rules(judge: Judge, request: Request, facts: Facts) -> tuple[Decision, Link | None]:
    decision = judge.decide(request)
    if decision.reason is not Reason.NOT_ALLOWED or facts.has_body or facts.is_upgrade:
        return decision, None
    for link in facts.links if request.method in ("GET", "HEAD") else ():
        if link.kind in (source := judge.decide(link.source)).follow:
            followed = Decision(
                "allow",
                Reason.ALLOWED_BY_LINK,
                source.rule,
                private=link.private and source.private,
                follow=frozenset({"redirects"}),
                withheld=source.withheld,
            )
            return followed, link
    return decision, None


def _with_asking(judge: Judge, request: Request, decision: Decision) -> Decision:
    """An answer can do only what its rule could under `allow`. Every later check still applies."""
    rule = judge.asked_by(request) or judge.asked_by(other_spelling(request) or request)
    is_unmatched = decision.reason in (Reason.NOT_ALLOWED, Reason.NOT_HTTP)
    if not (rule or (is_unmatched and judge.policy.asks_the_rest)):
        return decision
    if is_unmatched and request.method:
        decision = judge.if_answered.decide(request)
    elif is_unmatched:
        rules = judge.rules_for(request.host, request.port)
        if rules.deny or rules.bindings or rules.allow:  # what passed unread would get round them
            return decision
        if tunnel := judge.if_answered.decide_tunnel(request.host, request.port):
            decision = tunnel if request.tls or tunnel.protocol == "tcp" else decision
        elif not (rule or request.tls):
            decision = Decision("allow", Reason.ALLOWED_BY_ANSWER, protocol="tcp")
    if not decision.allowed:
        return decision
    return replace(decision, reason=Reason.ALLOWED_BY_ANSWER, rule=rule.origin if rule else "--ask")


def _as_tunnel(judge: Judge, request: Request) -> Decision:
    decision = judge.decide_tunnel(request.host, request.port)
    if decision and (decision.protocol != "tls" or request.tls):
        return decision
    host = judge.decide_host(request.host, request.port)
    if host.reason is Reason.DENIED_BY_RULE or judge.policy.mode == "none":
        return host
    return deny(Reason.NOT_HTTP if host.allowed else host.reason, "The connection was not HTTP.")


def _check_destination(snapshot: Snapshot, name: str, request: Request, *, is_bound: bool) -> None:
    phase, secret = snapshot.judge.phase, snapshot.policy.secrets.get(name)
    if not (secret and secret.usable_in(phase)):
        known = snapshot.secrets.get(name)
        message = f"{request} carries {name}, which is not offered in the {phase} phase."
        raise refusal(Reason.NOT_ALLOWED, message, known.origin if known else None)
    if not is_bound:
        hosts = ", ".join(dict.fromkeys(rule.host.text for rule in secret.to))
        message = f"{request} carries {name}, which may go only to {hosts}."
        raise refusal(Reason.SECRET_MISDIRECTED, message, secret.origin)
    if not request.tls:
        message = f"{request} carries {name} over plain HTTP. Use https://."
        raise refusal(Reason.SECRET_MISDIRECTED, message, secret.origin)


def _check_endpoint(secret: Secret, request: Request, decision: Decision) -> None:
    if secret.name in decision.unsure_secrets:
        raise Refusal(ambiguous(request, secret.origin))
    if secret.name not in decision.secrets:
        message = f"{request} carries {secret.name}, which is bound to other requests on that host."
        unbound = deny(Reason.NOT_ALLOWED, message, secret.origin)
        raise Refusal(replace(unbound, secrets=frozenset({secret.name})))


def _check_exclusive(snapshot: Snapshot, secret: Secret, request: Request, facts: Facts) -> None:
    def foreign(place: str, fix: str = "") -> Refusal:
        ours = f"${secret.variables[0]}" if secret.variables else "a token that keyless captured"
        message = f"{request}: {place} holds a credential that keyless did not issue. "
        message += fix or f"Send {ours} in it, or set `exclusive: false` on that secret."
        return refusal(Reason.FOREIGN_CREDENTIAL, message, secret.origin)

    for header, names, strangers in facts.fields:
        if header not in secret.headers:
            continue
        swapped = [
            snapshot.secrets[name] for name in names if counts(snapshot, Sighting(name, "header", header))
        ]
        if not swapped:
            raise foreign(f"the {header} header")
        # A signature is checked as a whole.
        if any(not any(each.signs or word in each.beside for each in swapped) for word in strangers):
            fix = f"If that is only a name or an id, list it under `secrets.{swapped[0].name.partition('.')[0]}.beside`."
            raise foreign(f"beside its placeholder, the {header} header", fix)
    is_upload = secret.signs and request.method not in ("GET", "HEAD")
    if is_upload and is_presigned(request) and Sighting(secret.name, "query") not in facts.sightings:
        raise foreign("the query")
