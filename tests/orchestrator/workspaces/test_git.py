"""Git inside a sandbox, and what becomes of both sides' commits."""

import os
import signal
from pathlib import Path

import pytest

from keyless import Sandbox
from tests.support.cli import json_lines, keyless
from tests.support.folders import files, sh
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("repository")
each_way = pytest.mark.parametrize("way", ["mount", "copy"])

LOG = "git log --format=%s"
CLEAN = "git fsck --no-dangling 2>&1 | grep -v ^[Cc]hecking || :; git status --porcelain"


def sharing(way, folder="."):
    return Sandbox(mount=folder) if way == "mount" else Sandbox(copy=folder, copy_out=folder)


def inside(box, script):
    done = box.exec(["sh", "-ec", script])
    assert done.exit_code == 0, done.stderr.decode()
    return done.stdout.decode()


@each_way
def test_commits_renames_branches_and_tags_come_home_after_gc(way):
    with sharing(way) as box:
        assert inside(box, CLEAN) == ""
        inside(
            box,
            """git mv old new; git rm -q gone; git commit -qm two; git tag -am first v1; git branch side
            git checkout -qb topic; echo three >code; git commit -qam three; git gc -q --prune=now
            echo staged >added; git add added""",
        )
    assert sh(
        f"{LOG}; git branch --show-current; git describe side; git log -1 --format=%an; ls; {CLEAN}"
    ).split() == [*("three", "two", "one", "topic", "v1", "me", "added", "code", "new", "A", "added")]


@each_way
def test_commits_cross_both_ways_while_it_runs(way):
    with sharing(way) as box:
        inside(box, "git branch theirs $(git commit-tree -p HEAD -m theirs HEAD^{tree})")
        eventually(lambda: sh(f"{LOG} -1 --branches=theirs* 2>&1").startswith("theirs"), 20)
        sh("echo mine >code; git commit -qam mine")
        eventually(lambda: "mine" in inside(box, f"{LOG} --all"), 20)
        assert inside(box, CLEAN) == ""
    assert sh(f"{LOG}; {CLEAN}").split() == ["mine", "one"]


def test_where_both_sides_moved_the_advice_merges_them(capfd):
    with sharing("copy") as box:
        inside(box, "echo theirs | tee gone new; git add .; git commit -qm theirs")
        sh("echo mine >code; git commit -qam mine")
    advice = capfd.readouterr().err.split("run `")[1].split("`")[0]
    assert sh(
        f"git add -A; git commit -qm all; {advice} -q --no-edit >/dev/null; cat code gone; {CLEAN}"
    ).split() == [
        "mine",
        "theirs",
    ]


def test_cp_does_not_roll_back_what_the_host_committed_and_packed():
    keyless(
        "up",
        "dev",
        "--copy",
        ".",
        "--setup",
        "git checkout -qb side; git commit -qm side --allow-empty; git gc -q",
    )
    sh("echo two >code; git commit -qam two; git gc -q; git status")
    keyless("cp", "dev:.", ".")
    assert sh(f"{LOG} main; {LOG} side; cat code; {CLEAN}").split() == ["two", "one", "side", "one", "two"]


@each_way
def test_what_the_sandbox_rewrites_or_deletes_can_still_be_found(way, capfd):
    sh("git branch keep $(git commit-tree -m kept HEAD^{tree}); git tag -am note v1")
    with sharing(way) as box:
        inside(
            box,
            "git remote add a .; git fetch -q a; git branch -qD keep; git tag -d v1; git commit -q --amend -m amended",
        )
    assert "note" in sh("git for-each-ref --format='%(subject)' refs/keyless")
    assert sh(f"{LOG}; git branch --list keep; {LOG} --glob=keyless | sort").split() == [
        "amended",
        "kept",
        "one",
    ]
    assert "deleted keep" in capfd.readouterr().err


@each_way
def test_a_linked_worktree_works_and_spares_its_siblings(way):
    sh("git worktree add -q ../linked; git worktree add -q ../other")
    with sharing(way, "../linked") as box:
        inside(box, "git worktree prune; echo two >code; git commit -qam two; git branch -f other; git gc -q")
    assert sh(f"cd ../linked; {LOG}; {CLEAN}; cd ../other; {LOG}; {CLEAN}").split() == ["two", "one", "one"]


def test_pruning_worktrees_in_the_main_one_has_no_effect():
    sh("git worktree add -q ../linked")
    keyless("run", "--mount", ".", "git", "worktree", "prune")
    assert sh(f"cd ../linked; {LOG}") == "one\n"


@each_way
def test_a_submodules_commits_come_home(way):
    sh("git clone -q . ../library; git submodule -q add ../library lib; git commit -qm lib")
    with sharing(way) as box:
        assert inside(box, f"{CLEAN}; git submodule status | cut -c1") == " \n"
        inside(box, "cd lib; echo two >code; git commit -qam inner; cd ..; git commit -qam outer")
    assert sh(f"{LOG} -1; {CLEAN}; cd lib; {LOG} -1; {CLEAN}").split() == ["outer", "inner"]


def test_remotes_branch_names_and_submodules_can_be_set_up_in_a_mount():
    sh("""git clone -q --bare . ../library; git submodule -q add ../library lib; git commit -qm lib
        git config -f .gitmodules submodule.lib.url /library; git commit -qam url; git clone -q . ../fresh""")
    with Sandbox(mount=["../fresh", "../library:/library:ro"]) as box:
        inside(
            box,
            """git init -q --bare /tmp/remote; git remote add up /tmp/remote; git branch -m trunk
            git push -qu up trunk; git commit -qm more --allow-empty; git push -q
            git -c protocol.file.allow=always submodule -q update --init""",
        )
    assert sh(
        f"cd ../fresh; git branch --show-current; {LOG} -1; {CLEAN}; cd lib; {LOG}; {CLEAN}"
    ).split() == [*("trunk", "more", "one")]


@each_way
def test_a_shallow_clone_works(way):
    sh("git commit -qm two --allow-empty; git clone -q --depth 1 file://$PWD ../shallow")
    with sharing(way, "../shallow") as box:
        assert inside(box, f"git commit -qm three --allow-empty; {LOG}; {CLEAN}").split() == ["three", "two"]
    assert sh(f"cd ../shallow; {LOG}; {CLEAN}").split() == ["three", "two"]


@each_way
def test_large_files_come_home_and_go_in_again(way):
    with sharing(way) as box:
        inside(box, "git lfs track '*.bin'; seq 9999 >a.bin; git add .; git commit -qm large")
    pointer, (stored,) = sh("git show HEAD:a.bin"), files(".git/lfs/objects").items()
    assert (Path(stored[0]).name in pointer, stored[1]) == (True, sh("seq 9999"))
    with sharing(way) as box:
        assert inside(box, f"rm a.bin; git checkout -q a.bin; tail -1 a.bin; {CLEAN}") == "9999\n"


@each_way
def test_a_folder_below_the_top_has_its_own_part_of_the_history(way):
    sh(
        "echo private >code; git commit -qam outside; echo two >old/file; git commit -qam within; echo dirty >gone"
    )
    with sharing(way, "old") as box:
        assert inside(box, f"{LOG}; git ls-files; {CLEAN}").split() == ["within", "one", "file"]
        assert "private" not in inside(box, "git cat-file --batch-all-objects --batch | tr -cd a-z")
        inside(box, "echo three >file; git commit -qam theirs")
    assert sh(f"{LOG}; git show HEAD:old/file HEAD:code; ls -A old; {CLEAN}").split() == [
        *("theirs", "within", "outside", "one", "three", "private", "file", "M", "gone")
    ]


def test_a_git_folder_can_be_mounted():
    script = "git commit -qm two --allow-empty; git config core.pager evil; git log --format=%s"
    assert keyless("run", "--mount", ".git:/workspace/.git", "sh", "-ec", script).stdout.split() == [
        "two",
        "one",
    ]
    assert "evil" not in Path(".git/config").read_text()
    assert "two" in sh(f"{LOG} --all")


@pytest.mark.parametrize("flags", [["--mount", "."], ["--copy", ".", "--copy-out", "."]])
def test_a_killed_owner_loses_no_rebase_and_no_stash(flags):
    script = """echo stashed >gone; git stash -q; git checkout -qb topic; echo a >new; git add .; git commit -qm first
        echo topic >code; git commit -qam second; git checkout -q main; echo main >code; git commit -qam main
        git rebase main topic || :; git commit -qam resolved"""
    keyless("up", "dev", *flags, "--setup", script)
    os.kill(json_lines("ps", "--json")[0]["owner"], signal.SIGKILL)
    keyless("rm", "dev")
    assert sh(f"{LOG} topic; {LOG} -3 --glob=keyless | sort; git show stash:gone").split() == [
        *("second", "first", "one", "first", "main", "resolved", "stashed")
    ]


def test_a_rebase_goes_on_after_a_restart():
    script = """git checkout -qb topic; echo topic >code; git commit -qam topic; git checkout -q main
        echo main >code; git commit -qam main; git rebase main topic || :"""
    keyless("up", "dev", "--mount", ".", "--setup", script)
    keyless("stop", "dev")
    keyless(
        "up",
        "dev",
        "--mount",
        ".",
        "--setup",
        "echo both >code; git add .; GIT_EDITOR=: git rebase --continue",
    )
    keyless("rm", "dev")
    assert sh(f"{LOG}; git branch --show-current; {CLEAN}").split() == ["topic", "main", "one", "topic"]


def test_notes_and_another_worktrees_commits_are_kept():
    with sharing("copy") as box:
        inside(
            box,
            "git notes add -m note; git worktree add -q --detach /tmp/w; git -C /tmp/w commit -qm aside --allow-empty",
        )
    assert {"aside", "+note"} <= {*sh(f"{LOG} -p --glob=keyless").split()}


@each_way
def test_the_hosts_rebase_can_be_finished_inside_with_its_autostash(way):
    sh("""git checkout -qb topic; echo topic >code; git commit -qam topic; git checkout -q main; echo main >code
        git commit -qam main; git checkout -q topic; echo dirty >gone; ! git rebase --autostash main""")
    with sharing(way) as box:
        inside(box, "echo both >code; git add code; GIT_EDITOR=: git rebase --continue")
    assert sh(f"{LOG}; cat gone; git branch --show-current").split() == [
        "topic",
        "main",
        "one",
        "dirty",
        "topic",
    ]


def test_large_files_come_with_a_second_try():
    script = "git lfs track '*.bin'; seq 9999 >a.bin; git add .; git commit -qm large"
    sh("git clone -q . ../out; touch ../out/.git/lfs")
    keyless("up", "dev", "--copy", ".", "--copy-out", "../out", "--setup", script)
    keyless("stop", "dev", code=1)
    sh("rm ../out/.git/lfs")
    keyless("rm", "dev")
    assert list(files("../out/.git/lfs").values()) == [sh("seq 9999")]


def test_a_copy_into_a_new_folder_is_a_whole_repository():
    sh("git remote add origin https://example.test/a.git")
    keyless("run", "--copy", ".", "--copy-out", "../out", "git", "commit", "-qm", "two", "--allow-empty")
    assert sh(f"{LOG}; cd ../out; {LOG}; git remote; {CLEAN}").split() == ["one", "two", "one", "origin"]


def test_a_repository_with_no_commit_yet_works():
    sh("mkdir ../new; cd ../new; git init -q; echo a >a")
    keyless("run", "--mount", "../new", "sh", "-ec", "git add a; git commit -qm first")
    assert sh(f"cd ../new; {LOG}; {CLEAN}") == "first\n"
