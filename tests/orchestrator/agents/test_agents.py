"""The real agents, against mocks of their APIs."""

import json

import pytest

from tests.support.cli import keyless, last_rows
from tests.support.models import DONE, VARIABLES
from tests.support.pki import KEY
from tests.support.terminal import in_terminal


def check_the_turn(project, models):
    assert (project / "made").read_text() == "written\n"
    inside = (project / "seen").read_bytes() + (project / "home.tar").read_bytes()
    assert (b"_API_KEY=ghp_" in inside, KEY.encode() in inside, KEY in json.dumps(models.bodies)) == (
        True,
        False,
        False,
    )
    rows = last_rows()
    assert [row for row in rows if row["verdict"] == "deny" and not row.get("quiet")] == []
    # A refusal that an agent waits on shows as the same request made again.
    muted = [(row["host"], row["path"]) for row in rows if row.get("quiet")]
    assert len(muted) == len(set(muted)), muted


@pytest.mark.parametrize("agent", VARIABLES)
def test_an_agent_finishes_a_turn_that_writes_a_file_and_a_later_run_resumes_it(agent, api, models, project):
    def run(prompt, *more):
        models.bodies.clear()
        flags = ["-p", api.policy({}), "--agent", agent, "--mount", ".", "--timeout", "100", *more]
        done = keyless("run", *flags, "--prompt", prompt, env={VARIABLES[agent]: KEY}, cwd=project)
        assert (DONE in done.stdout, "keyless: refused" in done.stderr) == (True, False), done.stderr
        return json.dumps(models.bodies)

    assert "-write a file" in run("-write a file")
    check_the_turn(project, models)
    model = "anthropic/claude-haiku-4-5" if agent == "opencode" else "the-chosen-model"
    resumed = run("the second day", "--resume", "--model", model)
    assert ("-write a file" in resumed, "the second day" in resumed) == (True, True)
    assert model.rpartition("/")[2] in resumed + api.seen[-1]["path"]


def test_claude_code_opens_in_a_terminal_with_no_questions(api, models, project):
    flags = ["-p", api.policy({}), "--agent", "claude-code", "--mount", "."]
    with in_terminal("run", *flags, env={"ANTHROPIC_API_KEY": KEY}, cwd=project) as terminal:
        terminal.read_until("bypass permissions on")
        terminal.type("make the file")
        terminal.read_until("make the file")
        terminal.type("\r")
        terminal.read_until(DONE)
        terminal.type("/exit")
        terminal.read_until("/exit")
        terminal.type("\r")
        terminal.read_until("keyless log")
        assert terminal.process.wait(60) == 0
    check_the_turn(project, models)


def test_an_agent_of_ones_own(isolated):
    (folder := isolated / "config" / "keyless" / "agents").mkdir(parents=True)
    (folder / "rules.yml").write_text("secrets: {K: {to: a.test}}")
    (folder / "Mine.yaml").write_text("""
        use: ./rules.yml
        env: {ALIAS: "${K}"}
        files: {.config/mine/tail: "${K: -4}"}
        interactive: [sh]
        prompt: [sh, -c, 'touch ~/.config/mine/x; echo "$0" $K $ALIAS $(cat ~/.config/mine/tail)', "${PROMPT}"]
    """)
    prompt, placeholder, alias, tail = keyless(
        "run", "--agent", "mine", input="${K}$(id)", env={"K": KEY}
    ).stdout.split()
    assert (prompt, alias, tail) == ("${K}$(id)", placeholder, placeholder[-4:])
    assert "needs a terminal" in keyless("run", "--agent", "mine", code=125).stderr
    assert "claude-code, codex, gemini, mine" in keyless("run", "--agent", "nonesuch", code=125).stderr


def test_claude_code_is_stopped_by_its_budget(api, project, models):
    flags = ["-p", api.policy({}), "--agent", "claude-code", "--mount", project, "--budget", "0.000001"]
    done = keyless(
        "run", *flags, "--timeout", "100", "--prompt", "work", env={"ANTHROPIC_API_KEY": KEY}, code=1
    )
    assert ("the agent has ended. The budget of the sandbox is spent" in done.stderr, len(models.bodies)) == (
        True,
        1,
    )
