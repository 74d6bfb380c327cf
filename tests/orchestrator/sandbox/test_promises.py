"""The promises that do not depend on the backend, in real containers."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import trio
import trustme

from keyless import AsyncSandbox
from tests.support import pki
from tests.support.api import running_api
from tests.support.cli import keyless, with_small_disk
from tests.support.pki import HOST, KEY
from tests.support.steps import AFTER_SENDING, BEFORE_SENDING

CURL = 'curl -sS -m 20 -H "Authorization: Bearer $TOKEN"'


@pytest.mark.parametrize(
    "issue",
    [
        lambda: trustme.CA().issue_cert(HOST),
        lambda: pki.CA.issue_cert(
            HOST, not_before=datetime(2020, 1, 1, tzinfo=UTC), not_after=datetime(2021, 1, 1, tzinfo=UTC)
        ),
        lambda: pki.CA.issue_cert("other.example.test"),
    ],
    ids=["untrusted", "expired", "wrongly-named"],
)
def test_an_upstream_with_a_bad_certificate_gets_no_request(issue, tmp_path):
    with running_api(tmp_path, issue()) as api:
        policy = api.policy({"secrets": {"TOKEN": {"to": HOST}}})
        done = keyless("run", "-p", policy, "--", "sh", "-c", f"{CURL} https://{HOST}/", env={"TOKEN": KEY})
    assert (json.loads(done.stdout)["error"]["reason"], api.seen) == ("upstream_tls", [])


def test_nothing_leaves_once_the_logs_disk_is_full(shell, api, engine, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    wrapper = with_small_disk(disk, "16k", tmp_path)
    if subprocess.run([*wrapper[:-4], "true"], capture_output=True).returncode:
        # Where users may not make namespaces, a limit on file size fails writes in the same way.
        wrapper, disk = ["prlimit", "--fsize=16384"], tmp_path
    requests = f"{CURL} -o /dev/null -w '%{{http_code}}\\n' 'https://{HOST}/[1-100]'"
    done = shell(requests, "--audit", disk / "log", wrapper=wrapper)
    statuses = done.stdout.split()
    recorded = {json.loads(line).get("path") for line in (tmp_path / "log").read_text().splitlines()}
    assert (set(statuses), statuses[-1]) == ({"200", "503"}, "503")
    assert len(api.seen) == statuses.count("200")
    assert {request["path"] for request in api.seen} <= recorded
    assert "Is its disk full?" in done.stderr


async def test_errors_deny(api, monkeypatch):
    def explode(*_, **__):
        raise RuntimeError(KEY)

    async def run(script):
        result = await box.exec(script)
        return result.exit_code, (result.stdout + result.stderr).decode()

    policy = api.policy({"secrets": {"TOKEN": {"to": "*.example.test"}}})
    async with AsyncSandbox(policy, environ={"TOKEN": KEY}) as box:
        log = box.audit_log
        # connect_to needs no vetting, so that step is left to the gateway's own tests.
        for number, step in enumerate(s for s in BEFORE_SENDING + AFTER_SENDING if not s.endswith(".vet")):
            requests, faults = len(api.seen), log.read_text().count("internal_error")
            with monkeypatch.context() as patch:
                patch.setattr(step, explode)
                code, output = await run(f"{CURL} --http1.1 https://host{number}.example.test/echo")
            assert (code != 0, KEY in output) == (True, False), step
            assert len(api.seen) == requests + (step in AFTER_SENDING), step
            with trio.fail_after(10):
                while log.read_text().count("internal_error") == faults:
                    await trio.sleep(0.01)
        assert await run(f"{CURL} https://{HOST}/") == (0, "hello\n")
    assert KEY not in log.read_text()


def test_a_policy_in_the_current_folder_is_not_picked_up(api, tmp_path):
    for name in ("keyless.yaml", ".keyless.yaml", "policy.yaml", "config.yaml"):
        (tmp_path / name).write_text("mode: public")
    (tmp_path / ".env").write_text("KEYLESS_ROOT=1")
    done = keyless("run", "--", "sh", "-c", "id -u; curl -s https://open.example.test/", cwd=tmp_path)
    assert (done.stdout.split()[0], "not_allowed" in done.stdout) == ("10001", True)


def test_the_suite_itself_notices_a_stray_lookup(tmp_path):
    env = {**os.environ, "TEST_STRAY_TRAFFIC": str(tmp_path / "stray")}
    lookup = "import sys; sys.audit('socket.getaddrinfo', 'a.test', 80, 0, 0, 0)"
    assert subprocess.run([sys.executable, "-c", lookup], env=env, capture_output=True).returncode
    assert "a.test" in (tmp_path / "stray").read_text()
