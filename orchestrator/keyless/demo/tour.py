"""The demo's steps. Every line of output comes from a real sandbox, and each claim is checked."""

import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import typer

from keyless.demo.api import HOST, serve_api
from keyless.host.progress import Progress
from keyless.host.text import printable
from keyless.sandbox.live import LiveSandbox
from keyless.sandbox.opening import open_sandbox
from keyless.spec.command import Capture, Command
from keyless.spec.errors import EngineError
from keyless.spec.plan import Plan
from keyless.spec.settings import configure
from keyless_certs.authority import Authority
from keyless_policies.load import load_policy

_POLICY = """\
secrets:
  DEMO_KEY:
    to: [{host}]
upstream:
  connect_to: {{{host}: "127.0.0.1:{port}"}}
  ca: ./demo-ca.pem
  proxy: none
"""
_WITH_KEY = 'curl -sS -H "Authorization: Bearer $DEMO_KEY"'


@asynccontextmanager
async def _beside_an_api(plan: Plan) -> AsyncIterator[tuple[LiveSandbox, str, str, list[str]]]:
    """Yields the sandbox, its policy's text, the real key, and the credentials that the API has seen."""
    key, authority = f"sk-{secrets.token_hex(16)}", Authority()
    seen: list[str] = []
    with serve_api(key, authority, seen) as port, tempfile.TemporaryDirectory() as folder:
        Path(folder, "demo-ca.pem").write_bytes(authority.pem)
        (path := Path(folder, "demo.yaml")).write_text(text := _POLICY.format(host=HOST, port=port))
        plan = replace(plan, policy=load_policy(path), environ={"DEMO_KEY": key})
        async with open_sandbox(plan, Progress()) as sandbox:
            yield sandbox, text, key, seen


async def round_trip(plan: Plan) -> None:
    async with _beside_an_api(replace(plan, command=["keyless", "doctor"])) as (sandbox, _, key, seen):
        output = await _output_of(sandbox, f"{_WITH_KEY} https://{HOST}/echo")
        if seen != [f"Bearer {key}"] or sandbox.session.placeholders["DEMO_KEY"] not in output:
            raise EngineError(
                f"a request did not make it through the gateway and back: {output}. Try --wire relay"
            )


async def tour() -> Path:
    """Returns its log."""
    plan = Plan(load_policy(), configure(), os.environ, command=["keyless", "demo"])
    async with _beside_an_api(plan) as (sandbox, text, key, seen):
        placeholder = sandbox.session.placeholders["DEMO_KEY"]
        _heading("A local API wants a key that was just made up. The policy binds it to that one host.")
        print("".join(f"  {line}\n" for line in text.splitlines()), end="")
        _heading("1. The sandbox holds only a placeholder.")
        await _show(sandbox, "echo $DEMO_KEY", placeholder, key)
        _heading("2. It can use the key all the same: the gateway swaps it in on the way out.")
        await _show(sandbox, f"{_WITH_KEY} https://{HOST}/whoami", "true", key)
        _heading("3. When the API echoes the key, the gateway scrubs it on the way back.")
        await _show(sandbox, f"{_WITH_KEY} https://{HOST}/echo", placeholder, key)
        print(f"  (the API received the real key: {'yes' if seen[-1:] == [f'Bearer {key}'] else 'no'})")
        _heading("4. Other hosts are refused, and so is sending the key to one.")
        await _show(sandbox, "curl -sS https://other.example.test/", "not_allowed", key)
        await _show(sandbox, f"{_WITH_KEY} https://thief.example.test/", "secret_misdirected", key)
    _heading("5. All of it is on record: keyless log")
    return sandbox.session.log.path


def _heading(text: str) -> None:
    typer.secho(f"\n{text}", bold=True)


async def _output_of(sandbox: LiveSandbox, script: str) -> str:
    output = Capture(10_000)
    await sandbox.process(Command(["sh", "-c", script], timeout=60)).run(None, output, output)
    return output.text


async def _show(sandbox: LiveSandbox, script: str, expected: str, key: str) -> None:
    typer.secho(f"  sandbox$ {script}", fg="cyan")
    text = await _output_of(sandbox, script)
    print("".join(f"  {printable(line)}\n" for line in text.splitlines()), end="")
    if expected not in text or key in text:
        raise EngineError("the demo did not go as it should: the output above says where")
