import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from hypothesis import given, strategies as st
from ruamel.yaml import YAML

from keyless.advice.judging import judged
from keyless.advice.learn import _Paths
from keyless_policies.decide import Judge, Request
from keyless_policies.load import load_policy
from keyless_policies.presets import PRESETS
from tests.support.cli import keyless
from tests.support.logs import add, new_run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "p.yaml"


def decided(policy, request_line):
    decision = Judge(policy).decide(Request.from_url(*request_line.split()))
    return sorted(decision.secrets) if decision.allowed else None


def test_init_gives_a_policy_that_passes_its_own_tests(file):
    keyless("policy", "init", file, "--use", "anthropic")
    assert "File exists" in keyless("policy", "init", file, code=2).stderr
    keyless("policy", "allow", file, "a.test")
    assert keyless("policy", "test", file).stdout == "1 passed, 0 failed\n"
    file.write_text(
        file.read_text() + "  - {request: post api.anthropic.com/v1/messages, expect: Allow, secrets: []}\n"
    )
    assert "may carry ANTHROPIC_API_KEY" in keyless("policy", "test", file, code=1).stdout


def test_the_schema_accepts_our_files_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads(keyless("policy", "schema").stdout))
    texts = [path.read_text() for path in (*PRESETS.glob("*.yaml"), *PRESETS.parents[1].glob("examples/*"))]
    for text in (
        *texts,
        keyless("policy", "init").stdout,
        "sandbox: {copy-out: ., memory: 1g, install: x}\nallow: a.test",
    ):
        validator.validate(YAML(typ="safe").load(text))
    assert not any(map(validator.is_valid, [{"alow": []}, {"mode": "open"}, {"allow": [{"hots": "a"}]}]))


def test_allow_keeps_a_secrets_host_open_and_loses_no_concurrent_rule(file):
    file.write_text("secrets: {K: {to: {host: a.test, paths: /v1/**}}}\n")
    file.chmod(0o640)
    keyless("policy", "allow", file, "a.test", "--method", "get", "--path", "/docs")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: keyless("policy", "allow", file, f"{name}.test"), "bcde"))
    requests = (
        "POST a.test/v1/x",
        "GET a.test/docs",
        "GET a.test/other",
        *(f"GET {name}.test" for name in "bcde"),
    )
    assert [decided(load_policy(file), each) for each in requests] == [["K"], [], None, [], [], [], []]
    before = file.read_bytes()
    assert "already allowed" in keyless("policy", "allow", file, "B.test").stderr
    assert "a URL stands" in keyless("policy", "allow", file, "https://f.test/", code=2).stderr
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (before, 0o640)


@pytest.fixture
def run(file):
    file.write_text(
        "mode: public\nsecrets:\n  K: {from: {file: k}, headers: x-k, to: [{host: '*.a.test', paths: /v1/**}]}"
    )
    with new_run(policy=str(file), secrets=["K", "UNUSED"]) as log:
        add(log, "api.a.test", secrets=["K"], method="POST", path="/v1/things/123")
        add(log, "docs.a.test", path="/v1/guide?page=2")
        add(log, "intra.test", address="10.0.0.1")
        add(log, "thief.test", "secret_misdirected", carried=["K"])
        add(log, "b.test", "not_allowed")
    return log.path


def test_learn_allows_the_run_and_binds_nothing_new(run, tmp_path):
    (learned := tmp_path / "learned.yaml").write_text(keyless("policy", "learn").stdout)
    expected = {
        "POST api.a.test/v1/other": ["K"],
        "POST api.a.test/admin": [],
        "GET docs.a.test/v1/guide": [],
        "PUT docs.a.test/v1/guide": None,
        "GET http://docs.a.test/": None,
        "GET thief.test": None,
        "GET b.test": None,
    }
    policy = load_policy(learned)
    assert {request: decided(policy, request) for request in expected} == expected
    assert (policy.secrets["K"].source.path, "x-k" in policy.secrets["K"].headers) == (tmp_path / "k", True)
    assert "#   GET b.test:443 (not_allowed): 1" in learned.read_text()
    assert (
        "0 requests would now be allowed, and 0 refused"
        in keyless("policy", "check", learned, "--against", run).stdout
    )
    learned.write_text(keyless("policy", "learn", "--paths").stdout)
    assert [decided(load_policy(learned), f"GET docs.a.test{path}") for path in ("/v1/guide", "/v1/x")] == [
        [],
        None,
    ]


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b", "7", "", "..", "%2F", "x;y", "*", "é", "c" * 70]), max_size=8),
        min_size=1,
        max_size=40,
    )
)
def test_learned_paths_allow_every_path_that_was_seen(seen):
    paths = _Paths()
    for segments in seen:
        paths.add("/" + "/".join(segments))
    judge = Judge(load_policy({"allow": {"host": "a.test", "paths": sorted(paths.patterns)}}))
    assert all(
        judge.decide(Request("a.test", 443, "GET", "/" + "/".join(segments))).allowed for segments in seen
    )


def test_a_replay_lists_what_would_change(run, tmp_path):
    (tmp_path / "new.yaml").write_text("allow: ['*.a.test', b.test, intra.test, thief.test]")
    lines = keyless("policy", "check", tmp_path / "new.yaml", "--against", run, code=1).stdout.splitlines()
    assert [line.split()[2:5] for line in lines[1:-1]] == [
        ["deny", "POST", "api.a.test:443/v1/things/123"],
        ["deny", "GET", "intra.test:443/"],
        ["allow", "GET", "b.test:443/"],
    ]


def test_the_shell_completes_commands_and_runs(run):
    def completed(line):
        env = {"_KEYLESS_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return keyless(env=env).stdout.split()

    assert (completed("keyless policy le"), completed("keyless log verify 2")) == (["learn"], [run.stem])


CONTROLS = """
use: [anthropic]
allow: [{host: git.example.test, push: agent/*}, {host: mcp.example.test, tools: list_*}]
ask: [{host: git.example.test, methods: DELETE}]
secrets: {ANTHROPIC_API_KEY: {models: claude-sonnet-*, budget: {usd: 5}}}
tests:
  - {request: POST git.example.test/a/git-receive-pack, push: agent/a, expect: allow}
  - {request: POST git.example.test/a/git-receive-pack, push: main, expect: deny}
  - {request: POST mcp.example.test/mcp, tool: drop, expect: deny}
  - {request: DELETE git.example.test/a, expect: ask}
  - {request: POST api.anthropic.com/v1/messages, model: claude-sonnet-4-5, expect: allow}
  - {request: POST api.anthropic.com/v1/messages, model: claude-opus-4-1, expect: deny}
  - {request: POST api.anthropic.com/v1/messages, fetch: "https://out.example.test/", expect: deny}
"""


def test_the_policy_commands_know_what_a_request_does(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(CONTROLS)
    keyless("policy", "test", path)
    assert "budget {usd: 5.0}" in keyless("policy", "check", path).stdout
    assert (
        "tool_refused"
        in keyless("policy", "explain", path, "POST", "mcp.example.test/mcp", "--tool", "drop", code=1).stdout
    )
    jsonschema.validate(YAML(typ="safe").load(CONTROLS), json.loads(keyless("policy", "schema").stdout))


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("flags", [[], ["--paths"]])
def test_a_learned_policy_frees_no_branch_and_no_tool(tmp_path, is_used, flags):
    (path := tmp_path / "policy.yaml").write_text(
        "allow: [{host: a.test, push: agent/*}, {host: a.test, paths: /mcp, tools: list_*}]"
    )
    with new_run(policy=str(path)) as log:
        add(log, method="POST", path="/mcp", **{"tool": "list_a"} if is_used else {})
        add(
            log,
            method="POST",
            path="/a/git-receive-pack",
            **{"refs": ["refs/heads/agent/a"]} if is_used else {},
        )
    learned = load_policy(path, content=keyless("policy", "learn", *flags).stdout.encode())
    tries = [("/mcp", {"tool": "list_a"}), ("/mcp", {"tool": "drop"})]
    tries += [
        (f"/{name}/git-receive-pack", {"push": [branch]})
        for name, branch in (("a", "agent/a"), ("a", "main"), ("b", "main"))
    ]
    verdicts = [
        judged(learned, Request("a.test", 443, "POST", path), **action).allowed for path, action in tries
    ]
    assert verdicts == [is_used, False, is_used, False, False]


def test_one_more_branch_opens_nothing_else(tmp_path):
    (path := tmp_path / "policy.yaml").write_text('use: ["github:acme/app:agent/*"]\n')
    keyless("policy", "allow", path, "github.com", "--push", "dev")
    pushes = (
        Request("github.com", 443, "POST", f"/{name}/git-receive-pack") for name in ("acme/app", "else/app")
    )
    assert [judged(load_policy(path), each, push=["dev"]).allowed for each in pushes] == [True, False]


def test_a_switch_where_rules_belong_names_its_place(tmp_path):
    (path := tmp_path / "policy.yaml").write_text("ask: true")
    assert "sandbox: {ask: true}" in keyless("policy", "check", path, code=2).stderr
