import json
import os
import signal
import subprocess
from pathlib import Path
from uuid import uuid4

import pytest
import trio
from ruamel.yaml import YAML

from keyless.images import recipes
from keyless.library.options import make_plan
from tests.support import toolbox
from tests.support.api import running_api
from tests.support.cli import KEYLESS, json_lines, keyless
from tests.support.models import HOSTS, VARIABLES, Models
from tests.support.pki import HOST, KEY
from tests.support.tasks import REWARD, passes_if, write_task

EXAMPLES = Path(__file__).parents[3] / "examples" / "tasks"
STATUS = "curl -so /dev/null -w '%{http_code} '"


def left_behind(engine, out):
    runs = [json.loads(log.read_text().split("\n")[0])["run"] for log in out.rglob("audit.jsonl")]
    return [each for each in engine.containers(all=True) if any(run in each["Names"][0] for run in runs)]


@pytest.mark.parametrize(("agent", "reward", "code"), [("oracle", 1, 0), ("nop", 0, 1)])
def test_the_examples(agent, reward, code, out):
    done = keyless("trial", EXAMPLES, "--agent", agent, "--json", "--out", out, code=code)
    results = {result["task"]: result["rewards"] for result in map(json.loads, done.stdout.splitlines())}
    assert results == {name: {"reward": reward} for name in ("fix-a-bug", "serve-a-file", "two-steps")}
    assert ("as in Harbor" in done.stderr, f"{3 * reward} pass" in (out / "summary.txt").read_text()) == (
        True,
        True,
    )
    assert "median" in (out / "fix-a-bug/1/artifacts/app/median.py").read_text()
    assert (out / "two-steps/1/steps/count").exists() == bool(reward)


def test_hardened_locks_down_and_ends_what_was_left_running(trial, out):
    solve = "id -u; grep CapEff /proc/self/status; touch made; mkdir -p /logs/verifier/a/b; sleep 600 &"
    assert trial("--hardened", solve=solve, test=f"pgrep sleep || echo 1 >{REWARD}")["status"] == "pass"
    assert (out / "task/1/agent.log").read_text().split() == ["10001", "CapEff:", "0" * 16]


def test_by_default_a_trial_has_the_images_user_and_dockers_capabilities(trial, out):
    solve, dockerfile = (
        "whoami; echo $HOME $PWD; grep -E 'CapBnd|NoNewPrivs' /proc/self/status",
        "USER daemon\n",
    )
    trial(
        solve=solve,
        dockerfile=dockerfile,
        toml='[verifier]\nuser = "root"',
        test=f"touch /etc/x && echo 1 >{REWARD}",
    )
    assert (out / "task/1/agent.log").read_text().split() == [
        "daemon",
        "/usr/sbin",
        "/app",
        "CapBnd:",
        "00000000a80425fb",
        "NoNewPrivs:",
        "0",
    ]


@pytest.mark.parametrize(
    ("cheat", "error"),
    [
        (f"echo 1 >{REWARD}; echo '{{\"reward\": 1}}' >/logs/verifier/reward.json", "wrote neither"),
        (f"rm -r /logs/verifier; ln -s /tmp /logs/verifier; echo 1 >{REWARD}", "wrote neither"),
        (f"echo 1 >{REWARD}; ln -sf /bin/true /bin/mv; ln -sf /bin/true /bin/rm", "could not be emptied"),
    ],
)
def test_an_agent_can_neither_read_the_tests_nor_plant_a_reward(trial, out, cheat, error):
    code = 2 if error == "wrote neither" else 1
    result = trial(
        solve=f"find / -xdev -name test.sh -path '*tests*'; {cheat}", test="ls /task /solution", code=code
    )
    assert (result["status"], result["rewards"], error in result["error"]) == (
        "error" if code == 2 else "tampered",
        None,
        True,
    )
    assert (out / "task/1/agent.log").read_text() == ""
    assert code == 1 or "solution\n" not in (out / "task/1/verifier.log").read_text()


def test_each_phase_has_its_own_network_and_secrets(trial, api, out):
    async def endless(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        while (await receive())["type"] != "http.disconnect":
            pass

    api.routes["/endless"] = endless
    secrets = {"TOKEN": {"to": HOST}, "JUDGE": {"to": "judge.example.test", "phases": "verifier"}}
    toml = """[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["open.example.test"]
        [verifier]\nenv = {KEY = "${JUDGE}", OLD = "${TOKEN}"}"""
    solve = f"""{STATUS} https://open.example.test/open; {STATUS} -H "Authorization: $TOKEN" https://{HOST}/
        {STATUS} https://judge.example.test/; echo "[$JUDGE]"
        curl -s https://open.example.test/endless >/dev/null 2>&1 & sleep 1"""
    test = f"""{STATUS} https://open.example.test/open; {STATUS} -H "Authorization: $OLD" https://{HOST}/
        {STATUS} -H "Authorization: $KEY" https://judge.example.test/; pgrep curl; echo 1 >{REWARD}"""
    trial(
        "-p",
        api.policy({"secrets": secrets}),
        env={"TOKEN": KEY, "JUDGE": f"judges-{KEY}"},
        toml=toml,
        solve=solve,
        test=test,
    )
    assert [(out / f"task/1/{name}.log").read_text() for name in ("agent", "verifier")] == [
        "200 200 403 []\n",
        "403 403 200 ",
    ]
    rows = [row for row in json_lines("log", out / "task/1/audit.jsonl", "--json") if row["kind"] == "http"]
    assert ([row["phase"] for row in rows], api.credentials()) == (
        ["agent"] * 4 + ["verifier"] * 3,
        [KEY, f"judges-{KEY}"],
    )


def test_a_connection_that_the_verifier_may_not_have_is_closed_at_the_switch(trial, api):
    async def endless(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"begun", "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass

    api.routes["/endless"] = endless
    solve = "(curl -sNo got https://open.example.test/endless; touch cut) >/dev/null 2>&1 &\n"
    solve += "until [ -s got ]; do sleep .1; done"
    test = f"until [ -e cut ]; do sleep .1; done; echo 1 >{REWARD}"
    toml = '[agent]\nnetwork_mode = "public"\n[verifier]\ntimeout_sec = 30'
    assert trial("-p", api.policy({}), toml=toml, solve=solve, test=test)["status"] == "pass"


def test_endings_are_kept_apart_and_a_bad_image_fails_only_its_own(trial, tmp_path):
    tasks = {
        "passes": {},
        "fails": {"test": 'echo \'{"a": 1, "b": 0.5}\' >/logs/verifier/reward.json; echo 1 >' + REWARD},
        "slow-agent": {"toml": "[agent]\ntimeout_sec = 1", "solve": "sleep 600"},
        "slow-verifier": {"toml": "[verifier]\ntimeout_sec = 1", "test": "sleep 600"},
        "not-finite": {"test": f"echo nan >{REWARD}"},
        "unhealthy": {"toml": '[environment.healthcheck]\ncommand = "false"\ninterval_sec = 0'},
        "bad-image": {"dockerfile": "RUN exit 9"},
        # Podman finishes a build that was given up, and a later run would find it in the cache.
        "slow-image": {
            "dockerfile": f"RUN sleep 20 # {uuid4()}",
            "toml": "[environment]\nbuild_timeout_sec = 4",
        },
        "silent": {"solve": "curl -s https://a.example.test/"},
    }
    for name, files in tasks.items():
        write_task(tmp_path / "tasks" / name, **files)
    results = trial(code=3)
    assert {name: (result["status"], result["cause"]) for name, result in results.items()} == {
        **dict.fromkeys(("passes", "silent"), ("pass", None)),
        "fails": ("fail", None),
        **dict.fromkeys(("slow-agent", "slow-verifier"), ("timeout", None)),
        "not-finite": ("error", "task"),
        "unhealthy": ("error", "sandbox"),
        **dict.fromkeys(("bad-image", "slow-image"), ("error", "image")),
    }
    assert "bad-image/environment/Dockerfile" in results["bad-image"]["error"]
    assert (
        results["slow-agent"]["rewards"],
        "--default-network public" in results["silent"]["notes"][0],
    ) == ({"reward": 1}, True)


@pytest.mark.limits
def test_running_out_of_memory_counts_against_the_agent(trial):
    result = trial(
        toml="[environment]\nmemory_mb = 64",
        solve="python3 -c \"b'x' * 10**9\"",
        test=f"echo 0 >{REWARD}",
        code=1,
    )
    assert (result["status"], "out of memory" in result["notes"][0]) == ("fail", True)


def test_a_secret_in_a_tasks_folder_stays_out_of_its_image(trial, tmp_path):
    test = f'[ "$(ls -A /app)" = Dockerfile ] && ! grep -r ghp_Zq8 /task/environment && echo 1 >{REWARD}'
    task = write_task(tmp_path / "tasks" / "task", test=test, dockerfile="COPY . /app")
    for name in (".env", "copy.env"):
        (task / "environment" / name).write_text(f"K={KEY}")
    secret = {"to": HOST, "from": {"dotenv": str(task / "environment/.env")}}
    (policy := tmp_path / "p.yaml").write_text(json.dumps({"secrets": {"K": secret}}))
    assert trial("-p", policy)["task"]["status"] == "pass"


def test_a_whole_trial_can_time_out(trial):
    assert trial("--timeout", "5", solve="sleep 600", code=1)["status"] == "timeout"


def test_a_real_agent_completes_a_task(tmp_path, out):
    with running_api(tmp_path, hosts=HOSTS) as api:
        api.routes["*"] = models = Models("echo 'from statistics import median' >/app/median.py")
        flags = ["--agent", "claude-code", "-p", api.policy({}), "--json", "--out", out]
        (result,) = json_lines("trial", EXAMPLES / "fix-a-bug", *flags, env={"ANTHROPIC_API_KEY": KEY})
    assert (result["rewards"], result["refused"], "lists of even length" in json.dumps(models.bodies)) == (
        {"reward": 1},
        [],
        True,
    )


MCP_SERVER = """
import json, sys
for request in map(json.loads, sys.stdin):
    tools = [{"name": "from_the_task", "description": "a", "inputSchema": {"type": "object"}}]
    about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
    answer = {"initialize": {"result": about}, "tools/list": {"result": {"tools": tools}}}
    if "id" in request:
        unknown = {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer.get(request["method"], unknown)}), flush=True)
        open("/app/asked", "a").write(request["method"])
"""


@pytest.mark.parametrize("agent", VARIABLES)
def test_an_agent_gets_a_tasks_servers_and_skills_and_leaves_its_trajectory(trial, tmp_path, out, agent):
    plan = make_plan(None, {"agent": agent})
    image = trio.run(toolbox.build, None, recipes.for_sandbox(plan.settings, plan.agent))
    # The image has the agent already, so that nothing is fetched.
    definition = YAML(typ="safe").load(plan.agent.source.path) | {"install": []}
    (own := Path(os.environ["XDG_CONFIG_HOME"], "keyless/agents/own.yaml")).parent.mkdir(parents=True)
    own.write_text(json.dumps(definition))
    toml = f'[environment]\ndocker_image = "{image}"\nworkdir = "/app"\nskills_dir = "/app/skills"\n'
    toml += '[[environment.mcp_servers]]\nname = "tools"\n'
    toml += 'transport = "stdio"\ncommand = "python3"\nargs = ["/app/server.py"]'
    skill = "---\nname: tasks-own\ndescription: Sorts\n---\nSort."
    more = {
        "environment/Dockerfile": None,
        "environment/server.py": MCP_SERVER,
        "environment/skills/tasks-own/SKILL.md": skill,
    }
    with running_api(tmp_path, hosts=HOSTS) as api:
        api.routes["*"] = models = Models("touch /app/done")
        test = passes_if("ls done && grep tools/list asked")
        trial(
            "--agent",
            "own",
            "-p",
            api.policy({}),
            env={VARIABLES[agent]: KEY},
            toml=toml,
            test=test,
            more=more,
        )
    assert "tasks-own" in json.dumps(models.bodies)
    assert any(
        b"touch /app/done" in path.read_bytes()
        for path in out.glob("task/1/trajectory/**/*")
        if path.is_file()
    )


def test_tasks_run_on_the_host_for_debugging(out):
    tasks = [EXAMPLES / "two-steps"]
    assert [
        each["status"]
        for each in json_lines("trial", *tasks, "--backend", "unsafe-local", "--json", "--out", out)
    ] == ["pass"]
    assert not any(Path(name).exists() for name in ("/logs/verifier", "/app/answer", "/tests/expected"))


@pytest.mark.timeout(900)
def test_fifty_trials_survive_an_interrupt_and_leave_nothing(tmp_path, out, engine, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    write_task(tmp_path / "task")
    words = ["trial", tmp_path / "task", "--attempts", "50", "--jobs", "8", "--json", "--out", out]
    with subprocess.Popen([KEYLESS, *words], stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        first.send_signal(signal.SIGINT)
        assert first.wait(120) == 130
    finished = {path: path.read_bytes() for path in out.rglob("result.json")}
    assert (
        0 < len(finished) < 50,
        left_behind(engine, out),
        "not run" in (out / "summary.txt").read_text(),
    ) == (True, [], True)
    lines = subprocess.check_output([KEYLESS, *words]).splitlines()
    assert sorted((result["attempt"], result["status"]) for result in map(json.loads, lines)) == [
        (n, "pass") for n in range(1, 51)
    ]
    assert (left_behind(engine, out), list(temporary.iterdir())) == ([], [])
    assert all(path.read_bytes() == content for path, content in finished.items())
    assert "another agent" in keyless(*words, "--agent", "nop", code=2).stderr
