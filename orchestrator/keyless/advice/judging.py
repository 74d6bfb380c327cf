"""The verdict on a request that is only described."""

from collections.abc import Sequence
from dataclasses import replace

from keyless_gateway import SENT, Facts, Fetch, Grant, ModelCall, Sighting, Snapshot, admit, advised
from keyless_policies.conditions import PUSH, TOOLS, whole_ref
from keyless_policies.decide import Decision, Request
from keyless_policies.model import Policy


def facts_of(
    push: Sequence[str] = (), tools: Sequence[str] = (), model: str | None = None, fetch: Sequence[str] = ()
) -> Facts:
    fetches = tuple(Fetch("url", url) for url in fetch)
    call = (
        ModelCall("tokens" if model else "none", (model,) if model else (), fetches)
        if model or fetch
        else None
    )
    return Facts(found=((PUSH, frozenset(map(whole_ref, push))), (TOOLS, frozenset(tools))), call=call)


def verdict_on(snapshot: Snapshot, request: Request, facts: Facts) -> Decision:
    verdict = admit(snapshot, request, facts)
    is_asked = isinstance(verdict, Grant) and verdict.question
    return (
        replace(verdict.decision, verdict="ask", message="It waits for an answer.")
        if is_asked
        else verdict.decision
    )


def judged(
    policy: Policy,
    request: Request,
    phase: str | None = None,
    *,
    push: Sequence[str] = (),
    tool: str | None = None,
    model: str | None = None,
    fetch: Sequence[str] = (),
) -> Decision:
    """It carries no secret, unless it asks for a model. Then it has each that it may."""
    snapshot, facts = Snapshot.of(policy, phase), facts_of(push, (tool or "").split(), model, fetch)
    decision = verdict_on(snapshot, request, facts)
    if model and decision.secrets:
        facts = replace(facts, sightings=tuple(Sighting(name, SENT) for name in sorted(decision.secrets)))
        decision = verdict_on(snapshot, request, facts)
    return advised(snapshot, request, facts, decision) if decision.verdict == "deny" else decision
