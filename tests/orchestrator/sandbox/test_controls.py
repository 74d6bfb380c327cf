"""Branches, tools, money and questions, with real clients in real containers."""

import json
import subprocess

import pytest

from keyless import Sandbox
from tests.support.api import replying
from tests.support.cli import json_lines, keyless, last_rows
from tests.support.models import Models
from tests.support.pki import HOST, KEY
from tests.support.waiting import eventually

PUSHES = f"""
git clone -q https://x:$TOKEN@{HOST}/acme/app.git . && git config user.email a@example.test && git config user.name a
head -c 40000000 /dev/urandom >large && git add large && git commit -qm large
git push origin HEAD:agent/one HEAD:main 2>&1 || echo first refused
git push -q origin HEAD:agent/two
git push origin :agent/two 2>&1 || echo deletion refused
"""
MCP_SERVER = """
import sys, uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
server = MCPServer("test")
server.tool(name="list_notes")(lambda: "notes")
server.tool(name="drop_notes")(lambda: print("DROPPED", flush=True))
security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
uvicorn.run(server.streamable_http_app(transport_security=security), port=8000, log_level="error")
"""
MCP_CLIENT = """
import anyio, sys
from mcp import Client
async def main():
    for mode in ("legacy", "2026-07-28"):
        async with Client("http://mcp.example.test/mcp", mode=mode) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            try:
                await client.call_tool("drop_notes")
            except Exception as error:
                notes = await client.call_tool("list_notes")
                print(mode, names, "may not be called" in str(error), notes.content[0].text)
anyio.run(main)
"""
SDKS = f"""
import anthropic, openai, os
claude = anthropic.Anthropic(api_key=os.environ["TOKEN"], base_url="https://{HOST}")
def ask(content):
    try:
        messages = [dict(role="user", content=content)]
        with claude.messages.stream(model="claude-sonnet-4-5", max_tokens=9, messages=messages) as s:
            print(s.get_final_text())
    except anthropic.APIStatusError as error:
        print(error.response.headers["x-keyless-reason"])
ask("read https://out.example.test/")
ask([dict(type="image", source=dict(type="url", url="https://out.example.test/"))])
gpt = openai.OpenAI(api_key=os.environ["TOKEN"], base_url="https://{HOST}/v1")
with gpt.responses.connect() as socket:
    for model in ("gpt-4o", "gpt-4o", "o3"):
        socket.response.create(model=model, input=[], max_output_tokens=100)
        print(next(each.type for each in socket if each.type in ("response.completed", "error")))
"""


def test_git_prints_a_refused_push_and_a_large_one_streams(api):
    bare = api.add_repository("acme/app.git")
    policy = api.policy({"secrets": {"TOKEN": {"to": [{"host": HOST, "push": "agent/*"}]}}})
    done = keyless("run", "-p", policy, "--", "sh", "-ec", PUSHES, env={"TOKEN": KEY})
    assert "[remote rejected] HEAD -> agent/one (keyless: refs/heads/main may not be pushed" in done.stdout
    assert ("first refused" in done.stdout, "deletion refused" in done.stdout) == (True, True)
    branches = subprocess.check_output(
        ["git", "-C", bare, "branch", "--format=%(refname:short) %(subject)"], text=True
    )
    assert branches.splitlines() == ["agent/two large", "main first"]
    assert [(row["refs"], row["verdict"]) for row in last_rows() if row.get("refs")] == [
        (["refs/heads/agent/one", "refs/heads/main"], "deny"),
        (["refs/heads/agent/two"], "allow"),
        ([":refs/heads/agent/two"], "deny"),
    ]


def test_the_mcp_sdk_sees_and_calls_only_its_tools_in_both_revisions(development_image):
    with Sandbox(image=development_image) as server:
        server.write_file("server.py", MCP_SERVER)
        server.exec(
            "python server.py >log 2>&1 </dev/null & until curl -s localhost:8000; do sleep 0.2; done",
            timeout=60,
        )
        route = {"mcp.example.test:80": f"127.0.0.1:{server.publish(8000, 0)}"}
        policy = {
            "allow": [{"host": "mcp.example.test:80", "tools": "list_*"}],
            "upstream": {"connect_to": route},
        }
        with Sandbox(policy, image=development_image) as box:
            done = box.exec(["python", "-c", MCP_CLIENT])
        assert done.stdout.decode().splitlines() == [
            f"{mode} ['list_notes'] True notes" for mode in ("legacy", "2026-07-28")
        ], done.stderr
        assert b"DROPPED" not in server.exec("cat log").stdout


def test_the_model_sdks_are_counted_and_refused(api, toolbox_image):
    api.routes["*"] = Models("true")
    limits = {"models": ["claude-*", "gpt-*"], "budget": {"usd": 5}}
    policy = api.policy(
        {
            "secrets": {
                "TOKEN": {
                    "to": [{"host": HOST, "api": "openai"}],
                    "headers": ["x-api-key", "authorization"],
                    **limits,
                }
            }
        }
    )
    with Sandbox(policy, image=toolbox_image, environ={"TOKEN": KEY}) as box:
        done = box.exec(["python", "-c", SDKS])
    assert done.stdout.decode().split() == [
        "The-work-is-done.",
        "provider_fetch",
        *["response.completed"] * 2,
        "error",
    ], done.stderr
    counted = [
        (row["kind"], row["model"], row["tokens"]["output"]) for row in last_rows() if row.get("cost_usd")
    ]
    assert counted == [("http", "claude-sonnet-4-5", 1), ("websocket", "gpt-4o", 2)]


def test_a_spent_budget_survives_a_restart(api, named_removed):
    usage = {"usage": {"input_tokens": 0, "output_tokens": 100_000}}
    api.routes["*"] = replying(json.dumps(usage).encode(), content_type="application/json")
    policy = api.policy({"allow": [{"host": HOST, "api": "anthropic"}]})
    call = [
        "exec",
        "spender",
        "--",
        "curl",
        "-s",
        "--http1.1",
        f"https://{HOST}/v1/messages",
        "--json",
        '{"model": "claude-sonnet-4-5"}',
    ]
    keyless("up", "spender", "-p", policy, "--budget", "1")
    assert "output_tokens" in keyless(*call).stdout
    keyless("stop", "spender")
    keyless("up", "spender")
    assert "The budget of the sandbox is spent: $1.50 of $1.00" in keyless(*call).stdout


def test_a_run_is_steered_from_another_terminal(background):
    fetch = "curl -s -o /dev/null -w '%{http_code}\\n' https://HOST.example.test/open"
    script = "; read go; ".join(
        ["echo ready", *(fetch.replace("HOST", name) for name in ("one", "two", "three"))]
    )
    owner = background(script, "--ask")

    def status_after(verdict=None):
        print(file=owner.stdin, flush=True)
        if verdict:
            (ask,) = eventually(lambda: json_lines("asks", "--json"))
            keyless("answer", ask["id"], verdict)
        return owner.stdout.readline().strip()

    assert (status_after("allow"), status_after("deny")) == ("200", "403")
    keyless("allow", "three.example.test", "--method", "get")
    assert status_after() == "200"
    owner.wait()
    assert [row["reason"] for row in last_rows()] == ["allowed_by_answer", "declined", "allowed_by_rule"]
    assert "no request waits" in keyless("answer", "abcdef", "allow", code=2).stderr


@pytest.mark.parametrize(("reply", "status"), [(True, b"200"), ("deny", b"403"), (ZeroDivisionError, b"403")])
def test_a_callback_answers(policy, reply, status):
    def on_ask(ask):
        asked.append((ask.host, ask.path))
        return 1 / 0 if reply is ZeroDivisionError else reply

    asked = []
    with Sandbox(policy, ask=True, on_ask=on_ask, environ={"TOKEN": KEY}) as box:
        assert (
            box.exec("curl -s -o /dev/null -w '%{http_code}' https://new.example.test/open").stdout == status
        )
    assert asked == [("new.example.test", "/open")]
