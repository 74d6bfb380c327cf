import json
from pathlib import Path

import pytest

from keyless_policies import transfer
from keyless_policies.errors import PolicyError
from keyless_policies.load import load_policy
from keyless_policies.model import EnvSource, FileSource, Flags
from keyless_policies.presets import preset_names
from tests.support.pki import CA, KEY

CLEAN = """\
mode: public
allow:
  - host: a.test
    methods: [GET]
    paths: [/x]
secrets:
  TOKEN:
    to: [a.test]
    headers: [x-team]
"""
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, flags=Flags(), **others):
        for name, content in {"p": text, **others}.items():
            Path(f"{name}.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_policy("p.yaml", flags)

    return load


def meaning(policy):
    rules = [*policy.allow, *policy.secrets["TOKEN"].to]
    shapes = [(rule.host.name, rule.methods, rule.paths, rule.origin) for rule in rules]
    return policy.mode, shapes, policy.secrets["TOKEN"].headers


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n").rstrip(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("a.test", '" A.Test. "').replace("GET", "get").replace("public", "Public"),
        CLEAN.replace("x-team", "X-Team").replace("[/x]", "/x").replace("[a.test]", "a.test"),
    ],
    ids=range(6),
)
def test_a_file_as_people_save_it_means_the_same(load, variant):
    assert meaning(load(variant)) == meaning(load(CLEAN))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("alow: [a.test]", "p.yaml:1: unknown key alow: did you mean allow?"),
        ("allow:\n  - host: a.test\n    method: GET", "p.yaml:3: unknown key method: did you mean methods?"),
        (
            "secrets:\n  K:\n    to: a.test\n    from: {fil: x}",
            "p.yaml:4: unknown key fil: did you mean file?",
        ),
        ("sandbox: {memroy: 1g}", "did you mean memory?"),
        ("allow: [a.test]\nallow: [b.test]", "p.yaml:2: allow already stands on line 1"),
        ("allow:\n  - a.test\n  - '*.co.uk'", "p.yaml:3: '*.co.uk' covers domains that anyone can register"),
        ("secrets: {K: {to: '*.com'}}", "anyone can register"),
        ("allow: ['*']", "mode: public"),
        ("allow: ['a.*.test']", "whole first label"),
        ("allow:\n  - *.a.test", "p.yaml:2: not valid YAML"),
        ("allow:\n  - *.a.test", "in quotes"),
        ("allow:\n\t- a.test", "not tabs"),
        ("allow:\n  - host:\xa0a.test\n    methods: [GET]", "Line 2 has a no-break space"),
        ("allow:\xa0[a.test]", "Line 1 has a no-break space"),
        ("```yaml\nallow: [a.test]\n```", "backticks"),
        ("allow: ['https://a.test/x']", "write 'a.test'"),
        ("allow: [a.test/x]", "belongs under `paths`"),
        ("allow: ['a.test:0']", "not a port"),
        ("allow: [{host: a.test, methods: []}]", "`methods` is empty"),
        ("allow:\n  - host: a.test\n    paths:", "`paths` is empty"),
        ("allow: [{host: a.test, methods: 'GET, POST'}]", "write a list"),
        ("allow: [{host: a.test, paths: [x]}]", "write '/x'"),
        ("allow: [{host: a.test, paths: ['/x?y']}]", "without the query"),
        ("allow: [{paths: [/x]}]", "`host` is missing"),
        ("mode: open", "'allowlist', 'public' or 'none'"),
        ("- a.test", "key: value"),
        ("secrets:\n  K:", "p.yaml:2: K has no `to`"),
        ("secrets: {K: {to: a.test, from: {env: A, file: b}}}", "exactly one"),
        ("secrets: {K: {to: a.test, headers: [Host]}}", "cannot carry a secret"),
        (
            "allow: [{host: a.test, paths: [/a]}]\nsecrets: {K: {to: [{host: a.test, paths: [/b/**]}]}}",
            "never widens",
        ),
        (
            "deny: ['*.a.test']\nsecrets: {K: {to: x.a.test}}",
            "p.yaml:2: K is bound to x.a.test, but the deny rule",
        ),
        ("upstream: {connect_to: {a.test: 'b.test:1'}}", "write an IP address"),
        ("upstream: {connect_to: {a.test: 169.254.169.254}}", "never opens"),
        ("upstream: {ca: missing.pem}", "cannot read missing.pem"),
        ("upstream: {ca: p.yaml}", "no PEM certificate"),
        ("sandbox: {cap: [net_admin]}", "NET_ADMIN is unknown, or would let the sandbox out"),
        ("sandbox: {memory: 512}", "with its unit"),
        ("use: [nonesuch]", "there is no preset 'nonesuch'"),
        ("use: [./p.yaml]", "circle"),
        (b"allow: [caf\xe9.test]", "save it as UTF-8"),
        pytest.param(BOMB, "aliases expanded", id="bomb"),
        ("a: &a [*a]", "aliases expanded"),
        pytest.param("[" * 5000, "nested", id="deep"),
        pytest.param("#" * 2_000_000, "over the limit", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_fix(load, text, words):
    with pytest.raises(PolicyError) as caught:
        load(text)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "text", ["secrets: {K: %s}", "secrets: {K: {to: a.test, from: %s}}", "secrets: [K=%s]"]
)
def test_a_pasted_key_is_not_repeated_in_the_error(load, text):
    with pytest.raises(PolicyError) as caught:
        load(text % KEY)
    assert KEY not in str(caught.value)


def test_a_key_typed_in_place_of_a_host_is_not_repeated(monkeypatch):
    monkeypatch.setenv("TOKEN", KEY)
    with pytest.raises(PolicyError, match=r"takes the hosts that may see the secret, not its value$"):
        load_policy(None, Flags(secrets=[f"TOKEN={KEY}"]))


def test_used_files_add_rules_once_and_the_top_file_may_source_their_secrets(load, tmp_path):
    policy = load(
        "use: [./a.yaml, ./b.yaml]\nsecrets: {ANTHROPIC_API_KEY: {from: {file: key}}}",
        a="use: [anthropic]\ndeny: [a.test]",
        b="use: [anthropic]\nsecrets: {K: {from: {env: OTHER}, to: b.test}}",
    )
    assert (len(policy.allow), policy.deny[0].origin) == (2, "a.yaml:2")
    assert [secret.source for secret in policy.secrets.values()] == [
        FileSource(tmp_path / "key"),
        EnvSource("OTHER"),
    ]


@pytest.mark.parametrize(
    ("used", "words"),
    [
        ("mode: public", "only the top policy file may set `mode`"),
        ("upstream: {connect_to: {a.test: 127.0.0.1}}", "may set `upstream`"),
        ("sandbox: {root: true}", "may set `sandbox`"),
        ("secrets: {X: {to: a.test, from: {command: [id]}}}", "only from a variable"),
        ("secrets: {X: {to: a.test, from: {file: /etc/hostname}}}", "only from a variable"),
        ("secrets: {K: {to: other.test}}", "already defined at a.yaml:1"),
    ],
)
def test_a_used_file_cannot_take_over(load, used, words):
    with pytest.raises(PolicyError, match=words):
        load("use: ./a.yaml\nsecrets: {K: {to: a.test}}", a=used)


def test_flags_add_to_the_file(load):
    policy = load(
        "mode: public", Flags(allow=["a.test,b.test"], secrets=["K=c.test", "K=d.test"], mode="allowlist")
    )
    assert (policy.mode, [rule.origin for rule in policy.allow]) == ("allowlist", ["--allow"] * 2)
    assert [rule.host.name for rule in policy.secrets["K"].to] == ["c.test", "d.test"]


def test_values_stay_as_typed(load):
    policy = load("sandbox:\n  env: {VERSION: 1.10, MODE: 010, DEBUG: no}")
    assert policy.sandbox["env"].value == {"VERSION": "1.10", "MODE": "010", "DEBUG": "no"}


def test_only_the_certificates_of_a_ca_file_are_kept(load, tmp_path):
    (tmp_path / "ca.pem").write_bytes(b"\xef\xbb\xbf" + CA.cert_pem.bytes() + CA.private_key_pem.bytes())
    assert load("upstream: {ca: ca.pem}").upstream.ca_pem == CA.cert_pem.bytes().decode()


def test_every_preset_and_example_loads():
    examples = list((Path(__file__).parents[2] / "policies" / "examples").glob("*.yaml"))
    policies = [*map(load_policy, examples), *(load_policy({"use": name}) for name in preset_names())]
    assert examples
    assert all(policy.allow or policy.deny or policy.secrets or policy.registries for policy in policies)


def test_a_policy_sent_to_another_process_is_the_same_policy():
    secrets = {
        "A": {"from": {"dotenv": "e"}, "to": {"host": "10.0.0.0/8:1", "limit": {"total": 1}}},
        "B": {"from": {"file": "f"}, "to": "b.test", "capture": {"fields": "t", "to": "c.test"}},
        "C": {"from": {"command": ["c"], "ttl": 5}, "to": "*.d.test", "type": "aws-sigv4", "phases": "x"},
    }
    upstream = {"connect_to": {"b.test": "[::1]:8"}, "proxy": "p.test:1"}
    policy = load_policy(
        {"use": ["github", "pip"], "secrets": secrets, "upstream": upstream, "sandbox": {"mount": "."}}
    )
    assert transfer.same_rules(policy, transfer.from_data(json.loads(json.dumps(transfer.to_data(policy)))))
    assert not transfer.same_rules(policy, load_policy({"use": ["github", "pip"], "secrets": secrets}))


def test_the_top_file_can_bind_a_presets_secret_further(load):
    secret = load("use: anthropic\nsecrets: {ANTHROPIC_API_KEY: {also_to: b.test, beside: me}}").secrets
    assert (secret["ANTHROPIC_API_KEY"].to[-1].host.text, secret["ANTHROPIC_API_KEY"].beside) == (
        "b.test",
        {"me"},
    )
    with pytest.raises(PolicyError, match="put these under `to`"):
        load("secrets: {K: {to: a.test, also_to: b.test}}")
