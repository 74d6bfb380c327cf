"""Nothing that a sandbox writes makes the host's git run it."""

from pathlib import Path

import pytest

from keyless import Sandbox
from keyless.workspaces.git.configs import harmless_lines
from tests.support.cli import keyless
from tests.support.folders import files, sh
from tests.support.waiting import eventually

TOOLS = """
    payload() { printf '#!/bin/sh\\ntouch "$TEST_FOLDER/ran"\\n' >$1; chmod +x $1; }
    arm() { git config -f $1/config core.fsmonitor 'touch "$TEST_FOLDER/ran"; false'; }
    nested() { git init -q $1; git -C $1 -c user.name=a -c user.email=a@b commit -qm a --allow-empty; }
"""
PLANTS = {
    "config": "arm .git",
    "hook": "mkdir -p .git/hooks; payload .git/hooks/pre-commit",
    "commondir": "nested /tmp/a; cp -r /tmp/a/.git evil; arm evil; echo ../evil >.git/commondir",
    "nested": "nested sub; git add sub; git commit -qm sub; arm sub/.git",
    "nested hook": "nested sub; payload sub/.git/hooks/pre-commit",
    "pointer": "nested sub; mv sub/.git store; echo 'gitdir: ../store' >sub/.git; git add sub; arm store",
    "link": "nested sub; mv sub/.git store; ln -s ../store sub/.git; arm store",
    "bare": "git init -q --bare sub; arm sub; git -C sub config core.bare false; git -C sub config core.worktree .",
    "unlistable": "nested sub; git add sub; arm sub/.git; chmod 100 sub",
    "in a cover's place": "mv old moved; mkdir old; nested old/.env; git add -f old/.env; arm old/.env/.git",
    "committed hook": "payload tools/hooks/post-checkout; git add tools; git commit -qm hook",
    "alias": "payload tools/status",
    "hooks path": "payload tools/hooks/pre-commit",
    "hooks path's parent": "mv tools t; mkdir -p tools/hooks; payload tools/hooks/pre-commit",
    "include": "mkdir made; arm made; cat made/config >shared.config",
}
USE_GIT = """git mine || :; git checkout -q HEAD -- tools || :; for folder in . sub; do
    git -C $folder status || :; git -C $folder commit -qm mine --allow-empty || :; done"""


@pytest.fixture
def guarded(repository):
    sh("""mkdir -p tools/hooks; touch tools/hooks/keep tools/status shared.config; git add .; git commit -qm tools
        git config core.hooksPath tools/hooks; git config include.path ../shared.config
        git config alias.mine '!sh tools/status;'; echo A_KEY=made-up >old/.env""")
    return repository.parent / "ran"


@pytest.mark.parametrize("way", ["nothing", "mount", "copy", "cp"])
@pytest.mark.parametrize("plant", PLANTS)
def test_a_plant_runs_only_where_nothing_guards(guarded, plant, way):
    script = TOOLS + PLANTS[plant].replace("/tmp/a", "$TEST_FOLDER/a" if way == "nothing" else "/tmp/a")
    if plant == "hook":
        sh("git config --unset core.hooksPath")
    if way == "nothing":
        sh(script)
    else:
        with Sandbox(
            **{"mount": {"mount": "."}, "copy": {"copy": ".", "copy_out": "."}, "cp": {"copy": "."}}[way]
        ) as box:
            assert box.exec(["sh", "-ec", script]).exit_code == 0
            if way == "cp":
                box.exec("chmod u+r sub")
                box.copy_out(".", ".")
    sh(USE_GIT)
    assert guarded.exists() == (way == "nothing")


def test_a_plant_is_defused_while_it_runs_and_after_its_owner_is_killed(guarded, background):
    script = f"{TOOLS} nested sub; arm sub/.git; echo ready; read x; arm sub/.git; echo again; sleep 600"
    owner = background(script, "--mount", ".")
    eventually(Path("sub/.git/config.from-sandbox").exists, 10)
    print(file=owner.stdin, flush=True)
    assert owner.stdout.readline() == "again\n"
    owner.kill()
    eventually(Path("sub/.git/config.from-sandbox.2").exists)
    sh(USE_GIT)
    assert not guarded.exists()


@pytest.mark.parametrize(
    ("flags", "script"),
    [
        (["--mount", ".", "--hide", ".git"], "payload tools/hooks/pre-commit"),
        (["--mount", "tools:/src"], "payload /src/hooks/pre-commit"),
        (
            ["--copy", ".", "--copy-out", "."],
            "rm -rf sub/.git; mkdir sub/hooks; payload sub/hooks/pre-commit",
        ),
    ],
)
def test_a_repository_that_is_not_shared_is_guarded_and_left_as_it_is(guarded, flags, script):
    sh("git init -q sub; git -C sub config core.hooksPath hooks")
    before = files(".git")
    keyless("run", *flags, "sh", "-ec", TOOLS + script)
    assert files(".git") == before
    sh(USE_GIT)
    assert not guarded.exists()


def test_a_new_repository_keeps_working_and_a_changed_hook_is_kept_aside(guarded):
    script = (
        TOOLS
        + "nested sub; git -C sub remote add origin https://example.test/a; payload tools/hooks/pre-push"
    )
    said = keyless("run", "--mount", ".", "sh", "-ec", script).stderr
    assert sh(
        "git -C sub remote; git -C sub log --format=%s; ls tools/hooks; find sub -name '*.from-*'"
    ).split() == [*("origin", "a", "keep", "pre-push.from-sandbox")]
    assert "pre-push.from-sandbox" in said


@pytest.mark.parametrize(
    "config",
    [
        "[core]\n\tfsmonitor = x",
        "[core] fsmonitor = x",
        "[core]\n\tbare = false\\\nfsmonitor = x",
        "[user]\n\tname = a\r[core]\rpager = x",
        '[remote "a"]\n\turl = ext::sh -c x',
        '[remote "a"]\n\turl = ssh://-oProxyCommand=x/a',
        "[include]\n\tpath = x",
    ],
)
def test_no_line_that_names_a_program_is_harmless(config):
    assert "x" not in "".join(harmless_lines(config))
