"""The real agents, against mocks of their APIs."""

import json
import os

import pytest

from tests.support.api import running_api
from tests.support.cli import keyless, last_rows
from tests.support.models import DONE, HOSTS, VARIABLES, Models
from tests.support.pki import KEY
from tests.support.terminal import in_terminal

# It gathers all that the agent's own processes and files hold.
COMMAND = "echo written >made; cat /proc/*/environ /proc/*/cmdline >seen; tar cf home.tar -C /home/sandbox ."


@pytest.fixture
def models():
    return Models(COMMAND)


@pytest.fixture
def api(tmp_path, models):
    with running_api(tmp_path, hosts=HOSTS) as api:
        api.routes["*"] = models
        yield api


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    os.chown(folder, os.getuid() or 4321, -1)
    return folder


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
def test_an_agent_finishes_a_turn_that_writes_a_file(agent, api, models, project):
    flags = ["-p", api.policy({}), "--agent", agent, "--mount", ".", "--timeout", "100"]
    done = keyless("run", *flags, "--prompt", "-write a file", env={VARIABLES[agent]: KEY}, cwd=project)
    assert (DONE in done.stdout, "keyless: refused" in done.stderr) == (True, False), done.stderr
    assert "-write a file" in json.dumps(models.bodies)
    check_the_turn(project, models)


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
