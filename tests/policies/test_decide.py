import pytest
from ruamel.yaml import YAML

from keyless_policies.decide import Judge, Request
from keyless_policies.load import load_policy


def decide(policy, request):
    return Judge(load_policy(YAML(typ="safe").load(policy))).decide(Request.from_url(*request.split()))


NARROWED = "{allow: [{host: a.test, methods: [get]}], secrets: {K: {to: [a.test, b.test]}}}"


@pytest.mark.parametrize(
    ("policy", "request_line", "reason", "secrets"),
    [
        ("", "GET https://a.test/", "not_allowed", ""),
        ("allow: []", "GET https://a.test/", "not_allowed", ""),
        ("allow: [a.test]", "GET http://A.test./", "allowed_by_rule", ""),
        ("mode: public", "PUT https://a.test:8443/", "allowed_by_mode", ""),
        ("mode: public", "GET http://10.0.0.1/", "private_address", ""),
        ("mode: public", "GET http://0xa000001/", "private_address", ""),
        ("allow: [10.0.0.0/8]", "GET http://10.0.0.1/", "allowed_by_rule", ""),
        ("allow: [169.254.169.254]", "GET http://169.254.169.254/", "private_address", ""),
        ("{mode: public, deny: [a.test]}", "GET https://a.test:8443/", "denied_by_rule", ""),
        (
            "{allow: [a.test], deny: [{host: a.test, methods: DELETE}]}",
            "delete https://a.test/",
            "denied_by_rule",
            "",
        ),
        (
            "{mode: none, allow: [a.test], secrets: {K: {to: a.test}}}",
            "GET https://a.test/",
            "not_allowed",
            "",
        ),
        (NARROWED, "GET https://a.test/", "allowed_by_rule", "K"),
        (NARROWED, "POST https://a.test/", "not_allowed", ""),
        (NARROWED, "POST https://b.test/", "allowed_by_secret", "K"),
        (NARROWED, "GET http://b.test/", "allowed_by_secret", ""),
        ("{mode: public, secrets: {K: {to: a.test}}}", "GET https://b.test/", "allowed_by_mode", ""),
        (
            "use: anthropic",
            "POST https://api.anthropic.com/v1/messages?beta=true",
            "allowed_by_rule",
            "ANTHROPIC_API_KEY",
        ),
        ("use: anthropic", "POST https://api.anthropic.com/v1/files", "not_allowed", ""),
    ],
)
def test_verdicts(policy, request_line, reason, secrets):
    decision = decide(policy, request_line)
    assert (decision.reason, decision.allowed) == (reason, reason.startswith("allowed"))
    assert decision.secrets == set(secrets.split())
