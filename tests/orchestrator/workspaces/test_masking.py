"""No key enters with a folder, and no stand-in comes back in a key's place."""

import re
from pathlib import Path

import pytest

from keyless import Sandbox, SandboxLost, WorkspaceError
from keyless.workspaces import private
from tests.support.cli import keyless
from tests.support.folders import sh
from tests.support.pki import HOST, KEY
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("repository")
each_way = pytest.mark.parametrize("way", ["--mount", "--copy"])

OTHER = "made-up-Zq81xT4mVb72LkPw"
CLUTTER = f"""printf 'PORT=3000\\nSTRIPE_KEY={OTHER}\\nTOKEN={KEY}\\n' >.env; echo .env >.gitignore
    echo '//npm.example.test/:_authToken={OTHER}' >old/.npmrc; echo 'machine a login b password {OTHER}' >.netrc
    echo API_KEY=fixture-value >test.env; git add test.env; git commit -qm fixture
    git remote add origin https://me:{OTHER}@example.test/a.git
    git config branch.main.remote https://{OTHER}@example.test/a.git"""


@each_way
def test_credential_files_are_masked_and_named(shell, way):
    sh(CLUTTER)
    script = f"""cat .env test.env; git remote get-url origin; echo "$TOKEN"
        ! grep -rsl {OTHER} /workspace /.keyless-git; echo DEBUG=1 >>.env"""
    done = shell(script, way, ".", *["--copy-out", "."] * (way == "--copy"))
    *seen, placeholder = done.stdout.split()
    assert seen == [
        *("PORT=3000", "STRIPE_KEY=masked-by-keyless-1", f"TOKEN={placeholder}"),
        *("API_KEY=fixture-value", "https://example.test/a.git"),
    ]
    assert {*re.findall(r"--reveal (\S+)", done.stderr)} == {".env", "old/.npmrc", ".netrc"}
    assert ("STRIPE_KEY" in done.stderr, "remote.origin.url" in done.stderr) == (True, True)
    assert (OTHER in done.stderr, KEY in done.stderr) == (False, False)
    assert Path(".env").read_text() == f"PORT=3000\nSTRIPE_KEY={OTHER}\nTOKEN={KEY}\n"
    assert Path(".env.from-sandbox").read_text().endswith("DEBUG=1\n")


@each_way
def test_a_revealed_file_still_holds_no_brokered_value(shell, way):
    sh(CLUTTER)
    seen = shell("cat .env", way, ".", "--reveal", ".env").stdout
    assert (OTHER in seen, KEY in seen) == (True, False)


def test_a_secrets_own_file_is_covered_in_a_mount():
    sh("echo short-42x >old/token; echo PIN=4711 >pins")
    sources = {"A": {"file": "old/token"}, "PIN": {"dotenv": "pins"}}
    policy = {"secrets": {name: {"to": HOST, "from": each, "scrub": False} for name, each in sources.items()}}
    with Sandbox(policy, mount=".") as box:
        assert box.exec("cat old/token pins").stdout == box.exec("echo $A; echo PIN=$PIN").stdout


def test_cp_masks_and_never_writes_a_stand_in_back():
    sh(CLUTTER)
    with Sandbox() as box:
        box.copy_in(".env", "/tmp/settings")
        assert OTHER.encode() not in box.read_file("/tmp/settings")
        box.copy_out("/tmp/settings", ".env")
    assert OTHER in Path(".env").read_text()


@each_way
def test_a_stand_in_is_not_committed_by_chance_nor_checked_out_if_forced(way):
    sh(
        f"echo A_KEY={OTHER} >.env; echo private >notes; echo A_KEY=fixture >a.env; git add a.env; echo A_KEY=mine >a.env"
    )
    flags = ["run", way, ".", *["--copy-out", "."] * (way == "--copy"), "--hide", "notes", "sh", "-ec"]
    keyless(*flags, "echo two >code; git add -A; git commit -qm two")
    said = keyless(*flags, "git add -f .env; git commit -qm forced").stderr
    assert sh("git show HEAD:a.env") == "A_KEY=fixture\n"
    assert "would put a stand-in over your .env" in said
    assert sh("git reset -q --hard; git log -1 --format=%s; cat .env notes").split() == [
        "two",
        f"A_KEY={OTHER}",
        "private",
    ]


def test_renaming_a_folder_uncovers_nothing_at_the_next_start():
    sh(
        f"mkdir .aws; printf '[default]\\naws_secret_access_key = {OTHER}\\n' >.aws/config; echo private >old/notes"
    )
    flags = ("run", "--mount", ".", "--hide", "/old/notes", "sh", "-ec")
    keyless(*flags, "mv .aws plain; mv old new")
    assert keyless(*flags, "cat plain/config new/notes").stdout.split()[-1] == "masked-by-keyless-1"


def test_a_sandbox_stops_when_the_host_replaces_a_masked_file():
    sh(CLUTTER)
    with Sandbox(mount=".") as box:
        sh("sed -i s/3000/3001/ .env")
        with pytest.raises(SandboxLost, match="replaced on the host"):
            box.exec("sleep 20")


def test_a_sandbox_stops_when_the_host_adds_a_file_with_a_key(policy):
    with Sandbox(policy, environ={"TOKEN": KEY}, mount=".") as box:
        sh(f"echo TOKEN={KEY} >.env")
        with pytest.raises(SandboxLost, match="may have read"):
            box.exec("sleep 20")


@each_way
def test_no_size_or_folder_is_exempt(shell, way):
    sh(f"mkdir -p node_modules/a; (seq 1500000; echo {KEY}) | tee large.log >node_modules/a/cache")
    done = shell("tail -qn1 large.log node_modules/a/cache; echo $TOKEN", way, ".")
    assert (len({*done.stdout.split()}), KEY in done.stdout) == (1, False)


@each_way
@pytest.mark.parametrize("then", [":", "git rm -q .env; git commit -qm oops; git gc -q"])
def test_a_key_in_history_is_refused_with_its_commit(shell, way, then):
    commit = sh(
        f"echo TOKEN={KEY} >.env; git add .; git commit -qm key; git rev-parse --short HEAD; {then}"
    ).strip()
    said = shell("git log -p", way, ".", code=125).stderr
    assert (f".env of the commit {commit}" in said, "--hide .git" in said, KEY in said) == (True, True, False)
    assert KEY not in shell("cat .env || :; ! git log -p", way, ".", "--hide", ".git").stdout


def test_a_key_that_the_host_commits_meanwhile_stays_out_of_a_copy(policy, capfd):
    with Sandbox(policy, environ={"TOKEN": KEY}, copy=".") as box:
        sh(f"echo {KEY} >code; git commit -qam key")
        eventually(lambda: "stay out of the sandbox" in capfd.readouterr().err, 20)
        assert KEY.encode() not in box.exec("git cat-file --batch-all-objects --batch").stdout


def test_a_second_search_reads_only_what_has_changed(policy, monkeypatch):
    def start(key):
        read.clear()
        with Sandbox(policy, environ={"TOKEN": key}, mount=".") as box:
            return box.read_file("code").decode(), sorted(read)

    read, honest = [], private.values_in
    monkeypatch.setattr(
        private, "values_in", lambda path, redactor: read.append(Path(path).name) or honest(path, redactor)
    )
    sh(f"echo {OTHER} >code; sleep .1")
    assert start(KEY) == (f"{OTHER}\n", ["code", "file", "gone"])
    assert start(KEY) == (f"{OTHER}\n", [])
    assert OTHER not in start(OTHER)[0]
    sh(f"touch -r code ../time; echo {KEY} >code; touch -r ../time code")
    content, names = start(KEY)
    assert (KEY in content, names) == (False, ["code"])


@each_way
def test_hidden_and_own_folders_are_neither_seen_nor_changed(way):
    sh("""mkdir -p .venv/bin build data node_modules/@esbuild/darwin-arm64
        echo host | tee .venv/pyvenv.cfg build/a data/a old/a.sqlite""")
    script = """cat .venv/* build/* data/* old/a.sqlite 2>/dev/null || :; ls node_modules 2>/dev/null || :
        python3 -m venv --without-pip --clear .venv; mkdir -p build; echo theirs >build/a"""
    flags = [way, ".", "--hide", "*.sqlite", "--hide", "data/", "--own", "build"]
    done = keyless("run", *flags, *["--copy-out", "."] * (way == "--copy"), "sh", "-ec", script)
    assert (done.stdout, "--reveal .venv" in done.stderr) == ("", True)
    assert sh("cat .venv/pyvenv.cfg build/a data/a old/a.sqlite; ls .venv/bin").split() == ["host"] * 4


def test_a_hidden_tracked_file_is_not_taken_for_deleted():
    keyless(
        "run",
        "--copy",
        ".",
        "--copy-out",
        ".",
        "--hide",
        "gone",
        "sh",
        "-ec",
        "echo two >code; git add -A; git commit -qm two",
    )
    assert sh("git ls-files; cat gone; git status --porcelain").split() == ["code", "gone", "old/file", "one"]


def test_a_key_in_a_name_is_refused(policy):
    sh(f"touch {KEY}.txt")
    with pytest.raises(WorkspaceError, match="name"):
        Sandbox(policy, environ={"TOKEN": KEY}, mount=".").start()
