"""Mounts, volumes and the disk budget, and what is left when an owner goes."""

import os
import signal
from pathlib import Path

import pytest

from keyless import ContainerProvider, Sandbox, SandboxLost, WorkspaceError
from keyless.backends.docker import disk, watchdog
from keyless.testing import ProviderConformance
from keyless.workspaces.sharing import Sharing
from tests.support.cli import json_lines, keyless
from tests.support.folders import OWNER, sh
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("named_removed")


@pytest.mark.parametrize("flags", [[], ["--root"]])
def test_a_mount_is_editable_on_both_sides_but_for_git_and_keys(repository, flags):
    sh("echo API_KEY=made-up >.env; echo private >hidden")
    script = """echo two >code; echo new >new; chmod u+s new; git commit -qam two; id -u; git config core.pager evil
        for attempt in 'mv .git other' 'rm .env' 'touch /data/x' 'touch /.keyless-git/*/objects/info'
        do $attempt 2>/dev/null && echo "$attempt"; done; cat /data/code .env /data/.env hidden"""
    done = keyless(
        "run", *flags, "--mount", ".", "--mount", ".:/data:ro", "--hide", "hidden", "sh", "-c", script
    )
    assert done.stdout.split() == ["0" if flags else str(OWNER), "two", *["API_KEY=masked-by-keyless-1"] * 2]
    assert {path.lstat().st_uid for path in (repository, *repository.rglob("*"))} == {OWNER}
    assert sh("git log -1 --format=%s; git config core.pager || :; cat .env").split() == [
        "two",
        "API_KEY=made-up",
    ]


def test_a_covered_folder_swapped_for_a_link_stops_the_start(repository, monkeypatch):
    def announce(self, stack):
        sh("mv old/deep elsewhere; ln -s ../elsewhere old/deep")
        honest(self, stack)

    sh("mkdir old/deep; echo API_KEY=made-up >old/deep/.env")
    honest = Sharing.announce
    monkeypatch.setattr(Sharing, "announce", announce)
    with pytest.raises(WorkspaceError, match="changed while"):
        Sandbox(mount=repository).start()


def test_commits_come_home_in_a_copy(repository):
    keyless(
        "run",
        "--copy",
        ".",
        "--copy-out",
        ".",
        "sh",
        "-ec",
        "git mv code moved; git commit -qm two; git gc -q",
    )
    assert sh("git log -1 --format=%s; ls; git status --porcelain").split() == ["two", "gone", "moved", "old"]


def test_commits_outlast_a_killed_owner(repository, background):
    owner = background(
        "echo two >code; git commit -qam two; echo three >code; git stash -q; echo ready; sleep 600",
        "--mount",
        ".",
    )
    owner.kill()
    eventually(lambda: sh("git log -1 --format=%s; git show stash:code 2>/dev/null || :") == "two\nthree\n")
    eventually(lambda: json_lines("ps", "--json") == [])


@pytest.mark.parametrize(
    "write",
    [
        "head -c 9M /dev/zero >/tmp/$i",
        "head -c 9M /dev/zero >$i",
        "exec {fd}>$i; rm $i; head -c 9M /dev/zero >&$fd",
    ],
)
def test_a_sandbox_over_its_disk_budget_is_stopped_alone(write, box, project):
    with Sandbox(disk="32m", mount=project) as greedy:
        assert greedy.exec("head -c 40M /dev/zero >one; s=$?; rm one; exit $s").exit_code != 0
        with pytest.raises(SandboxLost, match="raise --disk"):
            greedy.exec(["bash", "-c", f"for i in $(seq 60); do {write}; sleep .2; done; sleep 30"])
    assert box.exec("echo fine >file").exit_code == 0


def test_a_sandbox_whose_writing_cannot_be_measured_is_stopped(monkeypatch):
    monkeypatch.setattr(disk, "_MEASURE", "exit 1")
    with Sandbox(disk="32m") as box, pytest.raises(SandboxLost, match="could not be measured"):
        box.exec("for i in $(seq 60); do head -c 9M /dev/zero >$i; sleep .2; done; sleep 30")


class TestContainerProvider(ProviderConformance):
    @pytest.fixture
    def provider(self):
        return ContainerProvider()


def test_an_idle_time_out_releases_and_a_former_roots_files_stay_usable(engine):
    box = ContainerProvider(idle_timeout=3, root=True).acquire("a")
    box.exec("mkdir -m 700 work; echo kept >work/file")
    eventually(lambda: json_lines("ps", "--json")[0]["state"] == "stopped")
    with pytest.raises(SandboxLost):
        box.exec("true")
    assert (
        ContainerProvider().acquire("a").exec("echo more >>work/file; cat work/file").stdout
        == b"kept\nmore\n"
    )


def test_a_killed_owner_leaves_the_workspace_and_no_container(engine):
    keyless("up", "a", "--setup", "echo kept >>file")
    (running,) = json_lines("ps", "--json")
    os.kill(running["owner"], signal.SIGKILL)
    eventually(lambda: not engine.containers(all=True, filters={"name": running["run"]}))
    assert ContainerProvider().acquire("a").read_file("file") == b"kept\n"


def test_gc_removes_only_what_is_ours_and_ownerless(box, engine):
    image = engine.inspect_container(f"keyless-{box.id}")["Image"]
    ours = {watchdog.MACHINE_LABEL: watchdog.machine(), watchdog.STARTED_LABEL: "1"}
    reused_pid = {**ours, watchdog.OWNER_LABEL: f"{os.getpid()}-x"}
    dead = {**ours, watchdog.OWNER_LABEL: Path("/proc/sys/kernel/pid_max").read_text().strip() + "-x"}
    made = [
        engine.create_container(image, ["true"], labels=labels)["Id"]
        for labels in (dead, reused_pid, {**dead, watchdog.MACHINE_LABEL: "elsewhere"}, {})
    ]
    keyless("gc")
    left = [each for each in made if engine.containers(all=True, filters={"id": each})]
    for each in left:
        engine.remove_container(each)
    assert (left, box.exec("true").exit_code) == (made[2:], 0)


def test_work_comes_back_from_a_lost_container_even_if_its_user_cannot_read_it(engine, tmp_path):
    with Sandbox(copy_out=tmp_path / "out") as box:
        box.exec("mkdir shut; echo kept >shut/file; chmod 0 shut/file shut")
        engine.kill(f"keyless-{box.id}")
    assert (tmp_path / "out/shut/file").read_text() == "kept\n"
