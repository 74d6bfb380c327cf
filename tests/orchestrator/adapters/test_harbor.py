"""Harbor's own command line, from the environment that scripts/setup-harbor makes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from keyless.images import recipes
from keyless.library.options import make_plan
from tests.support import toolbox
from tests.support.api import running_api
from tests.support.models import HOSTS, Models
from tests.support.pki import KEY
from tests.support.tasks import REWARD, passes_if, write_features, write_task

KEYLESS = "keyless.adapters.harbor:Keyless"
QUIET = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def harbor(tmp_path, *flags, environment=KEYLESS, **variables):
    words = [
        Path(sys.prefix, "harbor/bin/harbor"),
        "run",
        "--env",
        environment,
        "-p",
        "tasks",
        "-o",
        "jobs",
        "-y",
        "-q",
        *flags,
    ]
    env = {**os.environ, **QUIET, "HOME": str(tmp_path), **variables}
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=280)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert results, done.stdout + done.stderr
    return {
        each["task_name"]: each["exception_info"] or each["verifier_result"]["rewards"] for each in results
    }


@pytest.mark.parametrize("environment", [KEYLESS, pytest.param("docker", marks=pytest.mark.compose)])
def test_each_feature_gets_the_same_reward(tmp_path, toolbox_image, environment):
    names = write_features(tmp_path / "tasks", toolbox_image)
    assert harbor(tmp_path, "--no-delete", environment=environment) == {name: {"reward": 1} for name in names}


def test_harbors_claude_code_finishes_a_task_with_no_key_inside(tmp_path):
    plan = make_plan(None, {"agent": "claude-code"})
    image = trio.run(toolbox.build, None, recipes.for_sandbox(plan.settings, plan.agent))
    closed = 'curl -s https://api.anthropic.com/v1/models | grep not_allowed && [ -z "$OPENAI_API_KEY" ]'
    toml = '[verifier]\nnetwork_mode = "no-network"\n'
    toml += '[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["api.anthropic.com"]'
    write_task(
        tmp_path / "tasks" / "task", toml, base=image, test=passes_if(f"[ -s /logs/agent/seen ] && {closed}")
    )
    with running_api(tmp_path, hosts=HOSTS) as api:
        api.routes["*"] = Models("cat /proc/*/environ /proc/*/cmdline >/logs/agent/seen")
        flags = ["-a", "claude-code", "-m", "anthropic/claude-sonnet-4-5", "--ek", f"policy={api.policy({})}"]
        assert harbor(tmp_path, *flags, ANTHROPIC_API_KEY=KEY, OPENAI_API_KEY=KEY[::-1]) == {
            "task": {"reward": 1}
        }
    (seen,) = (path.read_bytes() for path in tmp_path.glob("jobs/*/*/agent/seen"))
    assert (b"ANTHROPIC_API_KEY=" in seen, KEY.encode() in seen, b"OPENAI_API_KEY=" in seen) == (
        True,
        False,
        False,
    )


def test_a_key_with_no_known_host_stays_out_and_one_from_an_option_is_brokered(tmp_path, toolbox_image):
    for name in ("DEPLOY_TOKEN", "DATABASE"):
        write_task(tmp_path / "tasks" / name, f'[verifier]\nenv = {{A = "${{{name}}}"}}', base=toolbox_image)
    write_task(
        tmp_path / "tasks" / "own",
        solve="env",
        test=f"env >/logs/verifier/env; echo 1 >{REWARD}",
        base=toolbox_image,
    )
    flags = ["--ae", f"ANTHROPIC_API_KEY={KEY}a", "--ve", f"OPENAI_API_KEY={KEY}b"]
    results = harbor(tmp_path, *flags, DEPLOY_TOKEN=KEY[::-1], DATABASE="db://a", WORK=f"{KEY}a")
    assert [
        f"secret={name}=HOST" in results[name]["exception_message"] for name in ("DEPLOY_TOKEN", "DATABASE")
    ] == [True] * 2
    seen = "".join(
        next(tmp_path.glob(f"jobs/*/own*/{name}")).read_text()
        for name in ("agent/oracle.txt", "verifier/env")
    )
    assert ("ANTHROPIC_API_KEY=" in seen, "OPENAI_API_KEY=" in seen, KEY in seen) == (True, True, False)


def test_a_key_of_the_shells_stays_out_under_any_name(tmp_path, toolbox_image):
    write_task(tmp_path / "tasks" / "task", base=toolbox_image)
    result = harbor(tmp_path, "--ae", f"REMOTE=https://me:{KEY}@git.example.test", DEPLOY_TOKEN=KEY)["task"]
    assert "secret=DEPLOY_TOKEN=HOST" in result["exception_message"]
