"""What a run says it changed, and copies that are interrupted or have little to carry."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from keyless import Sandbox
from keyless.guest.client import Guest
from tests.support.cli import KEYLESS, json_lines, keyless
from tests.support.folders import sh
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("repository")

WORK = """echo two >code; git commit -qam two; rm gone; mkdir .vscode; echo {} >.vscode/tasks.json
    echo x >.envrc; echo x >"$(printf 'odd\\033[2J')\""""
FILES = {
    "code": "changed",
    "gone": "deleted",
    **dict.fromkeys([".envrc", ".vscode/tasks.json", "odd\033[2J"], "added"),
}


@pytest.mark.parametrize("flags", [["--mount", "."], ["--copy", "."], ["--copy", ".", "--copy-out", "."]])
def test_a_run_ends_with_what_changed_and_what_tools_run_unasked(flags):
    sh("echo .envrc >.gitignore")
    said = keyless("run", *flags, "sh", "-ec", WORK).stderr
    assert "5 files (3 added, 1 changed, 1 deleted) and 1 commit" in said
    assert "review   .envrc, .vscode/tasks.json" in said
    found, shown = json.loads(keyless("diff", "--json").stdout), keyless("diff").stdout
    assert (found["files"], [each.split()[1] for each in found["commits"]]) == (FILES, ["two"])
    assert ("deleted  gone" in shown, "\033" in shown) == (True, False)


@pytest.mark.parametrize("way", ["--mount", "--copy"])
def test_a_named_sandbox_has_a_diff_while_it_runs(way):
    keyless("up", "dev", way, ".")
    assert "nothing changed" in keyless("diff", "dev").stderr
    keyless("exec", "dev", "--", "sh", "-ec", WORK)
    assert json.loads(keyless("diff", "dev", "--json").stdout)["files"] == FILES
    assert "5 files" in keyless("stop", "dev").stderr


def test_a_commit_is_still_listed_once_the_host_has_built_on_it():
    keyless("up", "dev", "--mount", ".")
    keyless("exec", "dev", "--", "git", "commit", "-qm", "theirs", "--allow-empty")
    sh("git commit -qm mine --allow-empty")
    keyless("exec", "dev", "true")
    assert keyless("diff", "dev").stdout.split()[2:] == ["theirs"]


def test_what_a_copy_overwrote_or_deleted_is_kept():
    sh("echo mine >code")
    keyless("run", "--copy", ".", "--copy-out", ".", "sh", "-ec", "echo theirs >code; rm gone")
    kept = json.loads(keyless("diff", "--json").stdout)["replaced"]
    assert sh(f"cat code {kept}/code {kept}/gone").split() == ["theirs", "mine", "one"]


def test_only_changed_files_travel(monkeypatch):
    async def get_files(self, place, names, *rest):
        asked.extend(names)
        await honest(self, place, names, *rest)

    asked, honest = [], Guest.get_files
    monkeypatch.setattr(Guest, "get_files", get_files)
    with Sandbox(copy=".", copy_out=".") as box:
        box.exec("echo two >code")
    assert (asked, Path("code").read_text()) == (["code"], "two\n")


def test_ctrl_c_stops_a_copy_out_and_keeps_the_work():
    script = "mkdir many; cd many; seq 20000 | xargs touch"
    with subprocess.Popen(
        [KEYLESS, "run", "--copy-out", "../out", "sh", "-c", script], stderr=subprocess.PIPE
    ) as run:
        eventually(Path("../out/many").exists)
        run.send_signal(signal.SIGINT)
        assert b"The workspace is kept" in run.stderr.read()
    assert (run.returncode != 0, len(list(Path("../out/many").iterdir())) < 20000) == (True, True)
    keyless("rm", json_lines("ps", "--json")[0]["name"])
    assert len(list(Path("../out/many").iterdir())) == 20000
