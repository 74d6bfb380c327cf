import json
from contextlib import closing

import pytest

from keyless_gateway.audit.entry import Entry
from tests.support.cli import json_lines, keyless
from tests.support.logs import log_at
from tests.support.pki import KEY

NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}


@pytest.fixture
def policy(tmp_path):
    marker = tmp_path / "ran"
    source = json.dumps({"command": ["touch", str(marker)]})
    (path := tmp_path / "p.yaml").write_text(f"secrets:\n  K:\n    from: {source}\n    to: [a.test]\n")
    yield path
    assert not marker.exists()


def test_check_and_explain_run_nothing_and_answer_by_exit_code(policy):
    assert "1 secret" in keyless("policy", "check", policy).stdout
    (allowed,) = json_lines("policy", "explain", policy, "GET", "https://a.test/x", "--json")
    assert (allowed["verdict"], allowed["rule"], allowed["secrets"]) == ("allow", f"{policy}:4", ["K"])
    assert "--allow b.test" in keyless("policy", "explain", policy, "GET", "b.test", code=1).stdout
    assert "not a URL" in keyless("policy", "explain", policy, "GET", "ftp://a.test", code=2).stderr
    assert "cannot read" in keyless("policy", "check", policy.with_name("none"), code=2).stderr


@pytest.mark.parametrize(
    ("args", "env", "words"),
    [
        (["--secret", "GITHUB_TOKEN=a.test"], {"GITHUB_TOKEN": ""}, "GITHUB_TOKEN is empty"),
        (["--secret", "NOT_SET_ANYWHERE=a.test"], {}, "NOT_SET_ANYWHERE is not set"),
        (["--secret", "K=a.test", "--env", f"OTHER=x{KEY}"], {"K": KEY}, "OTHER holds the real value of K"),
        (["--secret", "K=a.test", "--", "echo", KEY], {"K": KEY}, "the command holds the real value of K"),
        (["--secret", "K=a.test", "--env", "K=1"], {"K": KEY}, "both a secret and a plain variable"),
        (["--env", "HOME"], {}, "NAME=value"),
        (["--allow", "*.com"], {}, "anyone can register"),
        (["--nonesuch"], {}, "nonesuch"),
        ([], {}, "no container engine answers"),
    ],
)
def test_a_run_that_cannot_start_exits_with_125_before_touching_the_engine(args, env, words):
    done = keyless("run", *args, env={**NO_ENGINE, **env}, code=125)
    assert words in done.stderr
    assert KEY not in done.stderr
    assert done.stdout == ""


def test_logged_text_cannot_steer_the_terminal(tmp_path):
    with closing(log_at(tmp_path / "log")) as log:
        Entry(
            log, str, id=1, kind="http", host="a.test", method="GET", path="/\x1b[2J\u202e\nfake[red]"
        ).end()
    assert "/\\x1b[2J\\u202e\\nfake[red]" in keyless("log", tmp_path / "log").stdout
    assert keyless("log", tmp_path / "log", "--json").stdout.rstrip("\n").isprintable()


def test_a_missing_log_is_explained():
    assert "no run yet" in keyless("log", code=2).stderr
    assert "neither a file nor a run" in keyless("log", "nonesuch", code=2).stderr


@pytest.mark.parametrize("args", [["--help"], ["policy", "check", "/dev/null"]])
def test_commands_without_a_sandbox_import_neither_docker_nor_mitmproxy(args):
    imported = keyless(*args, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert " typer\n" in imported
    assert " docker\n" not in imported
    assert " mitmproxy\n" not in imported
