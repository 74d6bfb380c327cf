"""A refusal's advice is followed to the letter, from its message alone, and the same request is sent again."""

import copy
import json
import re

import pytest
from hypothesis import assume, given, settings, strategies as st
from ruamel.yaml import YAML

from keyless_gateway import Facts, Grant, Sighting, Snapshot, admit, advised
from keyless_policies.decide import Request
from keyless_policies.errors import PolicyError
from keyless_policies.load import load_policy
from tests.support.bench import gateway
from tests.support.peers import Raw
from tests.support.pki import HOST, KEY

V1 = {"host": HOST, "methods": "GET", "paths": "/v1/**"}
NO_RULE = "No added rule can allow it"


def followed(document, message):
    document = copy.deepcopy(document)
    for rule, place in re.findall(r"add (.*?) under `([\w.]+)`", message.partition("To allow it")[2]):
        *parents, key = place.split(".")
        section = document
        for parent in parents:
            section = section.setdefault(parent, {})
        before = section.get(key, [])
        section[key] = [*(before if isinstance(before, list) else [before]), YAML(typ="safe").load(rule)]
    return document


@pytest.mark.parametrize(
    ("policy", "request_line", "is_keyed", "address"),
    [
        ({}, "GET /", False, None),
        ({}, "GET /", False, "10.0.0.1"),
        ({"allow": V1, "secrets": {"TOKEN": {"to": HOST}}}, "GET /user", True, None),
        ({"allow": HOST, "secrets": {"TOKEN": {"to": V1}}}, "GET /user", True, None),
        ({"allow": V1, "secrets": {"TOKEN": {"to": V1}}}, "POST /user", True, None),
        ({"secrets": {"TOKEN": {"to": V1}}}, "GET /user", True, None),
        ({"secrets": {"TOKEN": {"to": V1}}}, "GET /user", False, None),
        ({"secrets": {"TOKEN": {"to": V1}}}, "GET /v1/a", True, "10.0.0.1"),
        ({"secrets": {"TOKEN": {"to": V1}}}, "GET /v1/a", False, "10.0.0.1"),
        ({"mode": "public"}, "GET /", False, "10.0.0.1"),
        ({"allow": V1}, "GET /a/../b", False, None),
        ({"allow": V1}, "GET /a**b/%2A", False, None),
        ({"allow": V1}, 'PROPFIND /x"y,z#{}?q=1', False, None),
        ({"allow": V1}, "GET /" + "long/" * 100, False, None),
    ],
    ids=range(14),
)
async def test_following_the_advice_lets_the_same_request_through(policy, request_line, is_keyed, address):
    async with gateway(policy) as bench:
        bench.answers = {HOST: [address]} if address else {}
        (method, target), headers = request_line.split(), bench.bearer if is_keyed else {}
        # A name turns out to be private only once a rule lets it be looked up.
        for _ in range(1 + bool(address and not policy)):
            refused = await bench.get(target, headers, method=method)
            assert refused.status == 403
            await bench.change(policy := followed(policy, refused.error))
        assert (await bench.get(target, headers, method=method)).status == 200
        assert bench.requests[0].headers.get("authorization") == (f"Bearer {KEY}" if is_keyed else None)
        advice = (await bench.rows())[-2]["advice"]
        assert all(f"under `{each['under']}`" in refused.error for each in advice)


async def test_a_presets_secret_can_be_bound_further_from_the_top_file():
    async with gateway(policy := {"use": "anthropic"}, environ={"ANTHROPIC_API_KEY": KEY}) as bench:
        headers = {"x-api-key": bench.handle.placeholders["ANTHROPIC_API_KEY"]}
        refused = await bench.get("/v1/files", headers, host="api.anthropic.com")
        await bench.change(followed(policy, refused.error))
        assert (await bench.get("/v1/files", headers, host="api.anthropic.com")).reason == "upstream_tls"
        assert (await bench.get("/v1/skills", headers, host="api.anthropic.com")).reason == "not_allowed"


@pytest.mark.parametrize("policy", [{}, {"mode": "public"}])
async def test_following_the_advice_lets_another_protocol_through(policy):
    async with gateway(policy) as bench:
        await (client := Raw(bench.dial(HOST, 80))).send(b"\0\1\2")
        await client.until_closed()
        await bench.change(followed(policy, (await bench.row())["message"]))
        bench.handler = lambda peer: peer.send(b"hello")
        assert await Raw(bench.dial(HOST, 80)).until(b"hello")


@pytest.mark.parametrize(
    ("policy", "address"),
    [
        ({"mode": "none", "allow": HOST}, None),
        ({"allow": HOST, "deny": HOST}, None),
        ({"allow": HOST}, "169.254.169.254"),
        ({"allow": HOST, "secrets": {"TOKEN": {"to": HOST, "phases": "verifier"}}}, None),
    ],
)
async def test_where_no_rule_can_help_it_says_so(policy, address):
    async with gateway(policy) as bench:
        bench.answers = {HOST: [address]} if address else {}
        response = await bench.get(headers=bench.bearer if "secrets" in policy else {})
        assert (NO_RULE in response.error, "advice" in await bench.row()) == (True, False)


rules = st.fixed_dictionaries(
    {"host": st.sampled_from(["a.x.test", "*.x.test", "a.x.test:8443", "b.x.test", "10.0.0.1"])},
    optional={
        "methods": st.sampled_from(["GET", "POST"]),
        "paths": st.sampled_from(["/v1/**", "/a", "/*/b"]),
    },
)
policies = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["allowlist", "allowlist", "allowlist", "public", "none"]),
        "allow": st.lists(rules, max_size=2),
        "deny": st.lists(rules, max_size=1),
        "secrets": st.dictionaries(
            st.sampled_from("KL"), st.fixed_dictionaries({"to": st.lists(rules, min_size=1, max_size=2)})
        ),
    }
)
requests = st.builds(
    Request,
    st.sampled_from(["a.x.test", "b.x.test", "c.test", "10.0.0.1", "::1"]),
    st.sampled_from([443, 443, 8443]),
    st.sampled_from(["GET", "POST", "GET", "POST", ""]),
    st.sampled_from(["/", "/a", "/v1/a", "/v1/../a", "/x/b", "/**", "/a%2Fb", "/a;b", "//", "*", "/é"]),
)


@settings(max_examples=600)
@given(policies, requests, st.booleans(), st.booleans(), st.sampled_from([(), (), ("PUT",)]))
def test_all_advice_gives_a_valid_policy_that_allows_more_and_no_less(
    document, request, is_keyed, is_private, overrides
):
    try:
        before = Snapshot.of(load_policy(document))
    except PolicyError:
        assume(False)
    carried = document["secrets"] if is_keyed and request.method else ()
    facts = Facts(
        tuple(Sighting(name, "header", "authorization") for name in carried),
        overrides=overrides if request.method else (),
        is_private=is_private,
    )
    verdict = admit(before, request, facts)
    assume(not isinstance(verdict, Grant))
    decision = advised(before, request, facts, verdict.decision)
    if not decision.advice:
        assert NO_RULE in decision.message or decision.reason in ("secret_misdirected", "ambiguous_path")
        # Nor does the widest rule help.
        if NO_RULE in decision.message and request.method and not carried:
            widest = {"host": request.authority, "private": True}
            try:
                wide = load_policy({**document, "allow": [*document["allow"], widest]})
            except PolicyError:
                return
            assert not isinstance(admit(Snapshot.of(wide), request, facts), Grant)
        return
    after = Snapshot.of(load_policy(followed(json.loads(json.dumps(document)), decision.message)))
    assert isinstance(admit(after, request, facts), Grant)
    for other in (
        Request(host, port, "GET", "/v1/a") for host in ("a.x.test", "b.x.test") for port in (443, 8443)
    ):
        assert after.judge.decide(other).allowed >= before.judge.decide(other).allowed
