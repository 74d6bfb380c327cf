import sys
import warnings
from ipaddress import ip_address
from pathlib import Path

import pytest
import toml
from hypothesis import given, settings, strategies as st

from keyless.spec.errors import TaskError
from keyless.trials.phases import Phases
from keyless.trials.task import load_task, parse_config
from keyless_policies.decide import Judge, Request
from keyless_policies.load import load_policy
from tests.support.cli import json_lines, keyless
from tests.support.tasks import write_task

PUBLIC = '[environment]\nnetwork_mode = "public"'


def judge(folder, toml, policy, phase):
    task = load_task(write_task(folder, toml), folder / "out")
    return Judge(
        Phases(load_policy(policy), task.environment, "no-network").policy(phase, task.steps[0]), phase
    )


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("[environment]\ngpus = 1", "GPUs"),
        ('[environment]\nos = "Windows"', "Windows"),
        ('[[verifier.collect]]\ncommand = "a"\nservice = "db"', "no service"),
        ('[[steps]]\nname = "__pycache__"', "name of a folder"),
        ('[[steps]]\nname = "../x"', "name of a folder"),
        ('[agent]\nallowed_hosts = ["a.test"]', "needs network_mode"),
        ('[verifier]\nenv = {A = "${HOME}"}', "--pass-env"),
        ("[agent\n", "not valid TOML"),
        ("[agent]\nuser =\xa01", "no-break space"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tmp_path, toml, words):
    assert words in keyless("trial", write_task(tmp_path, toml), "--dry-run", code=2).stdout


@pytest.mark.parametrize("name", ["instruction.md", "environment/Dockerfile", "tests/data"])
def test_a_link_out_of_the_folder_is_refused(tmp_path, name):
    (path := write_task(tmp_path / "task") / name).unlink(missing_ok=True)
    path.symlink_to("/etc/hostname")
    with pytest.raises(TaskError, match=name):
        load_task(tmp_path / "task", tmp_path / "out")


def test_files_as_windows_saves_them_are_read_or_named(tmp_path):
    (write_task(tmp_path, "\ufeff[agent]\r\ntimeout_sec = 5\r\n") / "instruction.md").write_text(
        "\ufeff<!-- a canary -->\r\n\r\nDo\r\nit"
    )
    (step,) = load_task(tmp_path, tmp_path / "out").steps
    assert (step.agent.timeout_sec, step.instruction) == (5, "Do\nit")
    with pytest.raises(TaskError, match="Windows line ends"):
        load_task(write_task(tmp_path, test="#!/bin/sh\r\n"), tmp_path / "out")


@pytest.mark.parametrize(
    "toml", [PUBLIC, '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["10.0.0.0/8", "a.test"]']
)
def test_a_task_opens_no_private_address(tmp_path, toml):
    judging, request = judge(tmp_path, toml, {}, "agent"), Request.from_url("GET", "a.test")
    assert judging.decide(Request.from_url("GET", "10.0.0.1")).reason == "private_address"
    assert judging.vet(request, judging.decide(request), ip_address("10.0.0.1")).reason == "private_address"
    assert not getattr(judging.decide_tunnel("10.0.0.1", 22), "allowed", False)


@pytest.mark.parametrize("phase", ["agent", "verifier"])
def test_a_task_cannot_widen_where_a_secret_goes(tmp_path, phase):
    policy = {
        "allow": {"host": "*.a.test", "methods": "GET"},
        "secrets": {"K": {"to": "api.a.test", "phases": ["agent", "verifier"]}},
    }
    judging = judge(tmp_path, PUBLIC, policy, phase)
    assert [
        judging.decide(Request.from_url(method, "api.a.test")).secrets for method in ("GET", "DELETE")
    ] == [{"K"}, set()]
    assert judge(tmp_path, "", policy, phase).decide(Request.from_url("GET", "www.a.test")).allowed == (
        phase == "agent"
    )


def test_public_means_any_tcp_port_unless_the_user_denies_something(tmp_path):
    assert judge(tmp_path, PUBLIC, {"use": "codex"}, "agent").decide_tunnel("a.test", 22).allowed
    assert judge(tmp_path, PUBLIC, {"deny": "b.test"}, "agent").decide_tunnel("a.test", 22) is None


def test_a_dry_run_prints_the_plan_and_needs_no_engine_or_key(tmp_path):
    write_task(tmp_path, '[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.test"]')
    (plan,) = json_lines(
        "trial",
        tmp_path,
        "--agent",
        "codex",
        "--dry-run",
        "--json",
        env={"DOCKER_HOST": "unix:///nonexistent"},
    )
    assert [(each["hosts"], each["secrets"]) for each in plan["phases"]] == [
        (["api.openai.com:443"], ["OPENAI_API_KEY"]),
        (["a.test"], []),
    ]
    assert plan["image"].endswith("codex")


def table(**optional):
    return st.fixed_dictionaries({}, optional=optional)


SECONDS = st.integers(1, 9999) | st.floats(0.5, 9999)
ENV = st.dictionaries(st.sampled_from(["A", "B"]), st.sampled_from(["x", "${A}", "${B:-y}"]))
NETWORK = {
    "network_mode": st.sampled_from(["no-network", "allowlist", "allowlist", "public", "open"]),
    "allowed_hosts": st.lists(
        st.sampled_from(["A.test.", "*.b.test", "93.184.0.0/16", "::2", "c.test:80", "https://d.test"]),
        min_size=1,
        max_size=2,
    ),
}
CHECK = st.fixed_dictionaries(
    {"command": st.just("true")}, optional={"retries": st.integers(1, 9), "interval_sec": SECONDS}
)
PHASE = {"timeout_sec": SECONDS, "user": st.sampled_from(["agent", 1000]), **NETWORK}
ARTIFACTS = st.lists(st.sampled_from(["/a", "/b/../c"]), max_size=1) | st.just(
    [{"source": "/d", "destination": "e", "exclude": ["*.f"]}]
)
STEP = st.fixed_dictionaries(
    {"name": st.sampled_from(["one", "two", "One", "a/b"])},
    optional={
        "agent": table(**PHASE),
        "verifier": table(**PHASE),
        "min_reward": st.just(0.5) | st.just({"a": 1}),
    },
)
DOCUMENT = table(
    version=st.just("1.0"),
    agent=table(**PHASE),
    verifier=table(env=ENV, **PHASE),
    solution=table(env=ENV),
    environment=table(
        **NETWORK,
        docker_image=st.just("image"),
        build_timeout_sec=SECONDS,
        cpus=st.sampled_from([1, 0.5]),
        memory_mb=st.sampled_from([512, 2048]),
        memory=st.sampled_from(["2G", "512m", "0.5g"]),
        storage=st.just("10G"),
        allow_internet=st.booleans(),
        workdir=st.just("/app"),
        env=ENV,
        healthcheck=CHECK,
    ),
    steps=st.lists(STEP, min_size=1, max_size=2),
    multi_step_reward_strategy=st.sampled_from(["mean", "final"]),
    artifacts=ARTIFACTS,
)


def agree(ours, theirs):
    """Wherever both have a field."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return all(agree(value, theirs[name]) for name, value in ours.items() if name in theirs)
    if isinstance(ours, list):
        return len(ours) == len(theirs or ()) and all(map(agree, ours, theirs or ()))
    return ours == theirs or (isinstance(ours, dict) and ours["source"] == theirs)


@settings(max_examples=500)
@given(DOCUMENT)
def test_task_toml_is_read_as_harbor_reads_it(document):
    sys.path[:0] = {str(Path(sys.prefix, "reference"))} - {*sys.path}  # where `make test` puts it
    from harbor.models.task.config import TaskConfig

    text = toml.dumps(document)
    try:
        with warnings.catch_warnings(action="ignore"):
            theirs = TaskConfig.model_validate_toml(text).model_dump(mode="json")
    except ValueError:
        with pytest.raises(TaskError):
            parse_config(text)
        return
    ours = parse_config(text).model_dump(mode="json", exclude={"schema_version", "task"})
    ours["environment"]["network_mode"] = (
        ours["environment"]["network_mode"] or "public"
    )  # the one default we change
    theirs["multi_step_reward_strategy"] = theirs["multi_step_reward_strategy"] or "mean"
    assert agree(ours, theirs)


@pytest.mark.parametrize("name", ["instruction.md", "environment/Dockerfile", "tests/test.sh"])
def test_a_missing_file_is_named(tmp_path, name):
    (write_task(tmp_path / "task") / name).unlink()
    with pytest.raises(TaskError, match=name):
        load_task(tmp_path / "task", tmp_path / "out")


def test_a_folder_with_no_task_is_named(tmp_path):
    assert "task.toml" in keyless("trial", tmp_path, "--dry-run", code=2).stderr
