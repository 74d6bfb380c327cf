"""Each way to pay for an agent, against a mock that demands the real credential."""

import json
import os

import pytest

from keyless import PolicyError, Sandbox
from keyless.library.options import make_plan
from keyless.spec.errors import UsageError
from tests.support import aws
from tests.support.cli import keyless, last_rows
from tests.support.models import DONE
from tests.support.pki import KEY

BASE = "https://llm.example.test/team"
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_DEFAULT_REGION": "eu-west-1"}
LOGINS = {
    "subscription": ("claude-code", {"CLAUDE_CODE_OAUTH_TOKEN": KEY}, "api.anthropic.com/v1/"),
    "token": (
        "claude-code",
        {"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": f"{BASE}/"},
        "llm.example.test/team/v1/",
    ),
    "bedrock": ("claude-code", {**BEDROCK, **aws.REAL}, "bedrock-runtime.eu-west-1.amazonaws.com/model/"),
    "bedrock-key": ("claude-code", {**BEDROCK, "AWS_BEARER_TOKEN_BEDROCK": KEY}, "bedrock-runtime.eu-west-1"),
    "codex": ("codex", {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": BASE}, "llm.example.test/team/responses"),
    "gemini": (
        "gemini",
        {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": BASE},
        "llm.example.test/team/v1beta/",
    ),
    "opencode": ("opencode", {"GEMINI_API_KEY": KEY}, "generativelanguage.googleapis.com/v1beta/"),
}


@pytest.mark.parametrize(("agent", "variables", "place"), LOGINS.values(), ids=LOGINS)
def test_a_login_is_chosen_by_what_the_host_has_set(agent, variables, place, api, project):
    flags = ["-p", api.policy({}), "--agent", agent, "--mount", project, "--timeout", "100"]
    done = keyless("run", *flags, "--prompt", "write a file", env=variables)
    assert (DONE in done.stdout, "keyless: refused" in done.stderr) == (True, False), done.stderr
    posts = [row for row in last_rows() if row["method"] == "POST" and not row.get("quiet")]
    assert {
        (f"{row['host']}{row['path']}".startswith(place), row["status"], len(row["secrets"])) for row in posts
    } == {(True, 200, 1)}
    inside = b"".join(path.read_bytes() for path in project.iterdir())
    assert not any(value.encode() in inside for value in (KEY, *aws.REAL.values()))


def plan(variables, policy=None, **options):
    return make_plan(policy, {"agent": "claude-code", "environ": variables, **options})


def bindings(plan):
    return {name: {rule.host.text for rule in each.to} for name, each in plan.policy.secrets.items()}


def test_only_the_chosen_login_is_brokered_and_only_toward_its_own_host():
    both = {"ANTHROPIC_API_KEY": KEY, "CLAUDE_CODE_OAUTH_TOKEN": KEY, "CLAUDE_CODE_USE_BEDROCK": "0"}
    assert bindings(plan(both)) == {"ANTHROPIC_API_KEY": {"api.anthropic.com:443"}}
    assert bindings(plan(both, {"use": "claude-code"}, auth="Subscription", base_url=BASE)) == {
        "CLAUDE_CODE_OAUTH_TOKEN": {"llm.example.test:443"}
    }
    own = {"secrets": {"ANTHROPIC_API_KEY": {"to": "mine.example.test"}}}
    assert bindings(plan({}, own)) == {"ANTHROPIC_API_KEY": {"mine.example.test"}}
    assert plan({}, auth="bedrock").policy.secrets["AWS"].source.argv[:2] == ("aws", "configure")


def test_a_base_url_without_tls_gets_no_key_and_its_port_on_the_host():
    local = plan({"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": "http://127.0.0.1:11434"})
    assert (bindings(local), local.settings.host_port, local.problem) == ({}, [11434], "")
    assert (local.agent.env["ANTHROPIC_AUTH_TOKEN"], local.agent.env["ANTHROPIC_BASE_URL"]) == (
        "none",
        "http://localhost:11434",
    )


def test_a_key_and_its_base_url_stay_together():
    assert plan({"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": BASE}).given.items() >= {
        ("auth", "token"),
        ("base_url", BASE),
    }
    both = {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    assert list(bindings(plan(both, agent="opencode", model="openai/a", base_url=BASE))) == ["OPENAI_API_KEY"]
    with pytest.raises(UsageError, match="--auth anthropic or openai"):
        plan(both, agent="opencode", base_url=BASE)


@pytest.mark.parametrize("keys", ["from_host: {A: $B}", "base_url: $B", "details: {from: {file: /a}}"])
def test_a_projects_agent_file_cannot_read_the_host(keys, tmp_path):
    login = f"{{name: a, api: openai, secret: K, url: 'https://a.test', {keys}}}"
    (tmp_path / "a.yaml").write_text(f"{{interactive: [a], prompt: ['${{PROMPT}}'], logins: [{login}]}}")
    with pytest.raises(PolicyError, match="only an agent in"):
        plan({}, agent=str(tmp_path / "a.yaml"))


def test_what_is_lacking_or_wrong_is_named():
    assert (
        "ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN"
        in keyless("run", "--agent", "claude-code", "true", code=125).stderr
    )
    for options, variables, words in (
        ({"auth": "vertex"}, {}, "bedrock, token, api-key, subscription"),
        ({}, {"ANTHROPIC_BASE_URL": "https://me:hunter2@a.test"}, "no password"),
        ({"agent": None, "model": "x"}, {}, "pass --agent too"),
    ):
        with pytest.raises(UsageError, match=words) as caught:
            plan(variables, **options)
        assert "hunter2" not in str(caught.value)


def test_the_users_instructions_and_settings_go_in_and_their_logins_do_not(tmp_path, monkeypatch):
    stored = "sk-ant-oat01-Mq7Lw2Xe9Rt4Yu1Io6Pa3Sd8Fg5Hj0Kz"
    settings = {"model": "opus", "env": {"ANTHROPIC_API_KEY": stored}, "apiKeyHelper": f"echo {stored}"}
    for name, text in {
        "dotfiles/rules.md": f"Use tabs. Not {KEY}, nor {stored}. DB_PASSWORD=hunter22 or postgres://me:hunter23@db",
        ".claude.json": "mcp hunter24",
        ".claude/settings.json": "\ufeff" + json.dumps(settings),
        ".claude/.credentials.json": stored,
        ".claude/skills/deploy/run": "#!/bin/sh\necho deployed",
        ".claude/skills/deploy/.env": "PASSWORD=hunter2",
    }.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / ".claude/CLAUDE.md").symlink_to(tmp_path / "dotfiles/rules.md")
    (tmp_path / ".claude/skills/login").symlink_to(tmp_path / ".claude/.credentials.json")
    (tmp_path / ".claude/skills/deploy/notes.md").symlink_to(tmp_path / ".claude.json")
    (tmp_path / ".claude/skills/loop").symlink_to(tmp_path / ".claude")
    monkeypatch.setitem(os.environ, "HOME", str(tmp_path))
    with Sandbox(agent="claude-code", personal=True, environ={"ANTHROPIC_API_KEY": KEY}) as box:
        everything = box.exec("~/.claude/skills/deploy/run; grep -r '' ~").stdout.decode()
        inside = json.loads(box.read_file("/home/sandbox/.claude/settings.json"))
    assert (everything[:9], "Use tabs" in everything, inside["model"], inside["skipWebFetchPreflight"]) == (
        "deployed\n",
        True,
        "opus",
        True,
    )
    assert not any(value in everything for value in (KEY, stored, "hunter2"))
