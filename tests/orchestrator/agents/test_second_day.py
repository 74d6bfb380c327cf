"""Claude Code, from one day to the next."""

import json

import pytest

from tests.support.api import replying
from tests.support.cli import keyless
from tests.support.models import DONE
from tests.support.pki import HOST, KEY
from tests.support.terminal import in_terminal

pytestmark = pytest.mark.usefixtures("named_removed")

TOKEN = "made-up-token-for-the-mcp-server"
SERVER = f"""
const send = (id, result) => console.log(JSON.stringify({{jsonrpc: "2.0", id, result}}));
require("readline").createInterface({{input: process.stdin}}).on("line", async (line) => {{
  const {{id, method, params}} = JSON.parse(line);
  if (method == "initialize")
    send(id, {{...params, capabilities: {{tools: {{}}}}, serverInfo: {{name: "a", version: "1"}}}});
  else if (method == "tools/list") send(id, {{tools: [{{name: "ask", inputSchema: {{type: "object"}}}}]}});
  else if (method == "tools/call") {{
    const reply = await fetch("https://{HOST}/tickets", {{headers: {{authorization: "Bearer " + process.env.TOKEN}}}});
    send(id, {{content: [{{type: "text", text: await reply.text()}}]}});
  }} else if (id !== undefined) console.log(JSON.stringify({{jsonrpc: "2.0", id, error: {{code: -32601, message: "no"}}}}));
}});
"""


def test_a_named_sandbox_resumes_after_stop_and_up_and_its_mcp_server_has_a_brokered_token(
    api, models, project
):
    def prompt(text, *flags):
        models.bodies.clear()
        assert DONE in keyless("exec", "dev", "--prompt", text, *flags).stdout
        return json.dumps(models.bodies)

    keys, policy = (
        {"ANTHROPIC_API_KEY": KEY, "TOKEN": TOKEN},
        api.policy({"secrets": {"TOKEN": {"to": HOST}}}),
    )
    api.routes["/tickets"] = replying(b"three tickets are open")
    (project / "server.js").write_text(SERVER)
    keyless("up", "dev", "-p", policy, "--agent", "claude-code", "--mount", ".", env=keys, cwd=project)
    add = 'claude mcp add tickets -- env -i PATH="$PATH" TOKEN="$TOKEN" node /workspace/server.js'
    keyless("exec", "dev", "--", "sh", "-c", add)
    assert (
        "no conversation to resume" in keyless("exec", "dev", "--resume", "--prompt", "the first day").stderr
    )
    keyless("stop", "dev")
    assert "--agent claude-code" in keyless("up", "dev", env=keys).stderr
    assert "the first day" in prompt("the second day", "--resume")
    with in_terminal("exec", "dev", "--resume", env={}) as terminal:
        terminal.read_until("the second day")
    models.tool = "mcp__tickets__ask"
    fresh = prompt("ask about tickets", "-e", "ENABLE_TOOL_SEARCH=false")
    assert ("three tickets are open" in fresh, "the first day" in fresh) == (True, False)
    assert [each["credential"] for each in api.seen if each["path"] == "/tickets"] == [f"Bearer {TOKEN}"]


def test_only_a_run_that_resumes_in_the_same_project_gets_the_conversation(api, project, tmp_path):
    def found(*flags, folder=project, script="cat ~/.claude/projects/*/* 2>/dev/null; true"):
        flags = ["--agent", "claude-code", "--copy", folder, *flags, "--", "sh", "-c", script]
        return keyless("run", *flags, env={"ANTHROPIC_API_KEY": KEY}).stdout

    (other := tmp_path / "other").mkdir()
    found(script="mkdir -p ~/.claude/projects/a; echo said >~/.claude/projects/a/talk.jsonl")
    assert (found(), found("--resume", folder=other), found("--resume")) == ("", "", "said\n")
    flags = ["-p", api.policy({}), "--agent", "claude-code", "--copy", other, "--resume", "--prompt", "go"]
    done = keyless("run", *flags, env={"ANTHROPIC_API_KEY": KEY})
    assert (DONE in done.stdout, "no conversation to resume" in done.stderr) == (True, True)
