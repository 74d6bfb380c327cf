import asyncio
import io
import json
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.models.openai_responses import OpenAIResponsesModel
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from openai import AsyncOpenAI

from keyless.adapters.openai_agents import KeylessClient
from tests.support.api import replying
from tests.support.pki import HOST, KEY


def test_an_agents_command_runs_with_a_brokered_key(api, policy):
    async def model(scope, receive, send):
        command = f'cat given; curl -s -H "authorization: $TOKEN" https://{HOST}/'
        call = {
            "type": "function_call",
            "call_id": "1",
            "name": "exec_command",
            "arguments": json.dumps({"cmd": command}),
        }
        done = {
            "type": "message",
            "id": "2",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "done"}],
        }
        output = [done if api.credentials()[1:] else call]
        await replying(json.dumps({"id": "r", "output": output}).encode(), content_type="application/json")(
            scope, receive, send
        )

    api.routes["/responses"], client = (
        model,
        AsyncOpenAI(api_key="made-up", base_url=f"http://127.0.0.1:{api.plain_port}"),
    )
    manifest = Manifest(entries={"given": File(content=b"from the manifest\n")})
    agent = SandboxAgent(
        "a", model=OpenAIResponsesModel("m", client), default_manifest=manifest, capabilities=[Shell()]
    )
    config = RunConfig(
        sandbox=SandboxRunConfig(client=KeylessClient(policy, environ={"TOKEN": KEY})), tracing_disabled=True
    )
    result = asyncio.run(Runner.run(agent, "go", run_config=config))
    assert ("from the manifest\\nhello" in json.dumps(result.to_input_list()), KEY in api.credentials()) == (
        True,
        True,
    )


def test_a_session_resumes_from_its_snapshot(tmp_path):
    async def work():
        client = KeylessClient()
        async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
            await first.write(Path("a/kept"), io.BytesIO(b"\0kept"))
            with pytest.raises(errors.ExecTimeoutError):
                await first.exec("sleep 99", timeout=0.1)
            with pytest.raises(errors.WorkspaceReadNotFoundError):
                await first.read(Path("absent"))
        stored = json.loads(json.dumps(client.serialize_session_state(first.state)))
        async with await client.resume(client.deserialize_session_state(stored)) as second:
            return await first.running(), (await second.read(Path("a/kept"))).read()

    assert asyncio.run(work()) == (False, b"\0kept")
