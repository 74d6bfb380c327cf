"""`--copy-out`: across restarts, beside the host's own changes, and when there is no room."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from keyless import ContainerProvider, Sandbox, WorkspaceError
from tests.support.cli import json_lines, keyless, own_mounts
from tests.support.folders import files, sh
from tests.support.matrix import BACKEND
from tests.support.pki import KEY
from tests.support.waiting import eventually

STORED = Path(__file__).parents[3] / "stored" / "format-1"
BOTH_WAYS = ("--copy", ".", "--copy-out", ".")

pytestmark = pytest.mark.usefixtures("named_removed")


@pytest.fixture(autouse=True)
def project(repository):
    return repository


def test_a_restart_leaves_the_hosts_newer_work_untouched(project):
    keyless("up", "dev", *BOTH_WAYS, "--setup", "[ -e made ] || echo made >made")
    keyless("stop", "dev")
    sh(
        "echo two >code; git rm -qr gone old; git add .; git commit -qm two; git gc -q; echo three >code; rm made"
    )
    before = files(project)
    keyless("up", "dev", *BOTH_WAYS)
    assert (keyless("stop", "dev").stderr, files(project), Path("old").exists()) == ("", before, False)


def test_what_changed_on_both_sides_is_kept_in_both_versions_and_named_once(project):
    keyless("up", "dev", *BOTH_WAYS)
    keyless("exec", "dev", "--", "sh", "-c", "echo theirs | tee code gone old/file; git commit -qam theirs")
    sh("echo mine >code; git rm -q gone; git commit -qam mine; git gc -q")
    said = keyless("stop", "dev").stderr
    assert all(f"{name}.from-sandbox" in said for name in ("code", "gone"))
    assert "git merge keyless/" in said
    assert sh(
        "cat code code.from-sandbox old/file; git log -1 --format=%s main; git log -1 --format=%s --glob=keyless"
    ).split() == ["mine", "theirs", "theirs", "mine", "theirs"]
    sh("rm gone.from-sandbox")
    keyless("up", "dev", *BOTH_WAYS, "--setup", "echo again | tee code old/file")
    keyless("rm", "dev")
    assert sh(
        "cat code code.from-sandbox code.from-sandbox.2 old/file; ls gone* 2>/dev/null || :"
    ).split() == ["mine", "theirs", "again", "again"]


def test_a_second_run_into_one_folder_keeps_an_edit_there():
    def run():
        return keyless("run", "--copy", ".", "--copy-out", "../out", "sh", "-c", "echo theirs >code")

    run()
    Path("../out/code").write_text("mine\n")
    assert "code.from-sandbox" in run().stderr
    assert sh("cat ../out/code ../out/code.from-sandbox code").split() == ["mine", "theirs", "one"]
    assert json_lines("ps", "--json") == []


def test_a_later_start_with_no_options_is_copied_out_too():
    keyless("up", "dev", *BOTH_WAYS)
    keyless("stop", "dev")
    assert "as before" in keyless("up", "dev", "--setup", "echo two >code; git commit -qam two").stderr
    keyless("rm", "dev")
    assert sh("cat code; git log -1 --format=%s").split() == ["two", "two"]


def test_cp_spares_what_the_host_has_changed_since_it_went_in():
    keyless("up", "dev", "--copy", ".", "--setup", "echo theirs | tee code gone")
    sh("echo mine >code")
    assert "changed on the host" in keyless("cp", "dev:.", ".").stderr
    assert sh("cat code code.from-sandbox gone").split() == ["mine", "theirs", "theirs"]


def test_an_emptied_folder_is_filled_anew():
    for _ in range(2):
        shutil.rmtree("../out", ignore_errors=True)
        keyless("up", "dev", "--copy", ".", "--copy-out", "../out")
        keyless("stop", "dev")
        assert Path("../out/code").read_text() == "one\n"


def test_a_workspace_from_before_manifests_overwrites_nothing_that_differs(isolated, engine):
    shutil.copytree(STORED / "sandboxes", isolated / "state" / "sandboxes")
    (path,) = isolated.glob("state/sandboxes/*/record.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps({**record, "backend": BACKEND}))
    engine.create_volume(record["volume"])
    image = keyless("image", "ls", "--default").stdout.strip()
    binds = engine.create_host_config(binds=[f"{record['volume']}:/workspace"])
    filler = engine.create_container(image, ["true"], host_config=binds)
    engine.put_archive(filler, "/workspace", (STORED / "workspace.tar").read_bytes())
    engine.remove_container(filler)
    sh("mkdir ../seed; cd ../seed; echo same >same; echo mine >edited")
    keyless("up", "dev", "--copy", "../seed", "--copy-out", "../seed", "--secret", "K=a.test", env={"K": KEY})
    assert keyless("exec", "dev", "printenv", "K").stdout.strip() == record["placeholders"]["K"]
    keyless("stop", "dev")
    assert files("../seed") == {
        "same": "same\n",
        "made": "made\n",
        "edited": "mine\n",
        "edited.from-sandbox": "as it went in\n",
    }


def test_while_the_disk_is_full_nothing_deletes_the_work():
    script = """mkdir ../out; mount -t tmpfs -o size=1m tmpfs ../out; make='head -c 2M /dev/zero >work'
        keyless up dev --copy-out ../out --setup "$make" 2>/dev/null
        keyless stop dev || echo "stop $?"; keyless rm dev || echo "rm $?"
        keyless run --copy-out ../out sh -c "$make" || echo "run $?"
        keyless up unwanted --copy-out ../out --setup "$make"; keyless rm --force unwanted
        keyless ps --json >../kept; mount -o remount,size=9m ../out
        for name in $(grep -o '"name": "[^"]*' ../kept | cut -c10-); do
            rm -f ../out/work; keyless rm $name; wc -c <../out/work
        done"""
    output = sh(f"{' '.join(own_mounts())} sh -e 2>&1 <<'END'\n{script}\nEND")
    results = [line for line in output.splitlines() if not line.startswith("keyless:")]
    assert results == ["stop 1", "rm 1", "run 125", "2097152", "2097152"]
    assert (output.count("No space left on device"), output.count("The workspace is kept")) == (3, 3)
    assert json_lines("ps", "--json") == []


def test_a_full_state_folder_does_not_keep_the_work_from_being_saved(isolated):
    state = isolated / "state"
    script = f"""mkdir -p {state}; mount -t tmpfs -o size=2m tmpfs {state}; fill='cat /dev/zero >{state}/full'
        keyless up dev --copy . --copy-out . --setup 'echo named >code; seq 300 | xargs touch'
        eval "$fill" 2>/dev/null || :; keyless stop dev; cat code; cat /dev/zero >>{state}/full 2>/dev/null || :
        keyless up dev || echo "up $?"; rm {state}/full; keyless rm dev; mkfifo ../go
        keyless run --copy . --copy-out . sh -c 'echo ready; read x; echo run >code' <>../go | {{
            read x; eval "$fill" 2>/dev/null || :; echo >../go; cat; }}; cat code"""
    output = sh(f"{' '.join(own_mounts())} sh -e 2>&1 <<'END'\n{script}\nEND")
    assert [line for line in output.splitlines() if not line.startswith("keyless:")] == [
        "named",
        "up 2",
        "run",
    ]
    assert output.count("No space left on device") >= 3
    assert "is it running" not in output


def test_the_work_outlasts_a_killed_owner_and_a_lost_container(engine):
    keyless("up", "dev", *BOTH_WAYS, "--setup", "echo killed >code")
    os.kill(json_lines("ps", "--json")[0]["owner"], signal.SIGKILL)
    keyless("rm", "dev")
    with Sandbox(copy=".", copy_out=".") as box:
        box.exec("echo lost >gone")
        assert [row["name"] for row in json_lines("ps", "--json")] == [box.id]
        engine.kill(f"keyless-{box.id}")
        eventually(lambda: sh("cat gone") == "lost\n")
    assert sh("cat code") == "killed\n"


def test_a_provider_keeps_a_workspace_whose_folder_is_now_a_link():
    provider = ContainerProvider(copy_out="../out")
    provider.acquire("a").write_file("work", "done")
    sh("rmdir ../out; ln -s project ../out")
    with pytest.raises(WorkspaceError, match="replaced with a link"):
        provider.destroy("a")
    sh("rm ../out")
    provider.destroy("a")
    assert (files("../out"), Path("work").exists()) == ({"work": "done"}, False)


def test_hard_links_and_changes_of_kind_lose_nothing():
    with Sandbox(copy=".", copy_out=".") as box:
        box.exec("ln code twin; rm -r gone old; mkdir gone; echo inside >gone/file; ln -s code old")
        sh("echo mine >code")
    assert sh("cat code twin gone/file; readlink old").split() == ["mine", "one", "inside", "code"]


def test_a_mounted_folder_is_copied_out_too():
    keyless("run", "--mount", ".:ro", "--copy-out", "../out", "true")
    assert Path("../out/old/file").read_text() == "one\n"
