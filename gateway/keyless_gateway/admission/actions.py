"""Whether a request may push these refs, or call these tools."""

import re
from dataclasses import replace
from urllib.parse import quote, unquote

from keyless_gateway.admission.facts import UNREADABLE
from keyless_gateway.admission.grants import Case
from keyless_gateway.errors import Refusal, refusal
from keyless_policies import github
from keyless_policies.conditions import DELETED, LIMITS, MUTATIONS, PUSH, TOOLS, names
from keyless_policies.decide import Judge, Request, may_match
from keyless_policies.model import Rule
from keyless_policies.readings import as_sent, readings_of
from keyless_policies.reasons import Reason

_PUSH_PATH = re.compile(r"(.*?)(\.git)?/git-receive-pack/?", re.IGNORECASE)
_REASONS = {PUSH: Reason.PUSH_REFUSED, TOOLS: Reason.TOOL_REFUSED}


def check_actions(case: Case) -> None:
    _check_limits(case)
    if twin := other_spelling(case.request):
        if (decision := case.snapshot.judge.decide(twin)).reason is Reason.DENIED_BY_RULE:
            raise Refusal(decision)
        _check_limits(Case(case.snapshot, twin, case.facts, case.decision, case.carried, case.api))
    if case.request.host == github.API:
        _check_githubs_api(case)


def other_spelling(request: Request) -> Request | None:
    """Of a push. Servers take a repository's name with `.git` or without."""
    if not dict(request.facts).get(PUSH) or not (
        match := _PUSH_PATH.fullmatch(unquote(as_sent(request.path)))
    ):
        return None
    return replace(request, path=quote(f"{match[1]}{'.git' * (not match[2])}/git-receive-pack"))


def _check_limits(case: Case) -> None:
    judge, request, found = case.snapshot.judge, case.request, dict(case.facts.found)
    for key in (key for key in LIMITS if found.get(key)):
        if not (rules := rules_about(case, key)):
            continue
        for why in (each.removeprefix(UNREADABLE) for each in found[key] if each.startswith(UNREADABLE)):
            raise refusal(
                Reason.BAD_REQUEST, f"The request has to be read to be judged, and {why}.", rules[0].origin
            )
        if key == PUSH and "push-options" in case.facts.push_capabilities:
            message = f"{request} has push options, with which a server may merge or move other branches. Leave out -o."
            raise refusal(Reason.PUSH_REFUSED, message, rules[0].origin)
        for method in (request.method, *case.facts.overrides):
            for each in sorted(found[key]):
                if limiting := unmet_limit(judge, replace(request, method=method), key, each):
                    raise refusal(_REASONS[key], _why_not(key, each, limiting), limiting[0].origin)


def rules_about(case: Case, key: str) -> list[Rule]:
    request = case.request
    rules = case.snapshot.judge.rules_for(request.host, request.port).conditional
    requests = [replace(request, method=method) for method in (request.method, *case.facts.overrides)]
    return [
        rule
        for rule in rules
        if key in dict(rule.conditions) and any(may_match(rule, each) for each in requests)
    ]


def unmet_limit(judge: Judge, request: Request, key: str, found: str) -> list[Rule] | None:
    for rules in judge.limits_on(request, key):
        if not any(names(key, dict(rule.conditions)[key], found) for rule in rules):
            return rules
    return None


def githubs_push_rule(judge: Judge, repository: str = "") -> Rule | None:
    """One that has a say on pushes to that repository, or to any."""
    pushes = [
        Request(github.GIT, 443, "POST", f"/{repository}{end}/git-receive-pack") for end in ("", ".git")
    ]
    for rule in judge.rules_for(github.GIT, 443).conditional:
        if PUSH in dict(rule.conditions) and (
            not repository or any(may_match(rule, each) for each in pushes)
        ):
            return rule
    return None


def paths_of(request: Request) -> set[str]:
    """Each way in which a server could read it."""
    return set(readings_of(as_sent(request.path)).values())


def _check_githubs_api(case: Case) -> None:
    judge, request = case.snapshot.judge, case.request
    if {request.method, *case.facts.overrides} <= {"GET", "HEAD"} or not githubs_push_rule(judge):
        return
    repositories = {github.repository_whose_refs_move(path.rstrip("/")) for path in paths_of(request)}
    mutations = dict(case.facts.found).get(MUTATIONS, frozenset()) - github.GH_MUTATIONS
    for repository in repositories | ({""} if mutations else set()):
        if repository is not None and (rule := githubs_push_rule(judge, repository)):
            what = f"the mutation {min(mutations)[:100]}" if mutations else str(request)
            message = f"Pushes are limited, and {what} could move a branch or a tag. Push with git instead."
            raise refusal(Reason.PUSH_REFUSED, message, rule.origin)


def _why_not(key: str, found: str, rules: list[Rule]) -> str:
    allowed = ", ".join(sorted({each for rule in rules for each in dict(rule.conditions)[key]})) or "none"
    if key == TOOLS:
        return f"The tool {found[:200]} may not be called. The rule's `tools` are: {allowed}."
    if found.startswith(DELETED):
        return f"{found[1:200]} may not be deleted, as the rule has `push`."
    return f"{found[:200]} may not be pushed. The rule's `push` allows: {allowed}."
