import os
import socket

import pytest

from keyless import NotAccepted, Sandbox, WorkspaceError
from tests.support.cli import keyless
from tests.support.folders import give_away
from tests.support.pki import HOST, KEY


def test_a_copy_is_redacted_and_only_its_changes_come_back(shell, project):
    (project / ".env").write_text(f"K={KEY}\n")
    (project / "same.json").write_text(f'["{KEY}"]')
    (project / "large").write_bytes(bytes(9 * 1024**2 - 9) + KEY.encode())
    (project / "link").symlink_to("/etc/hostname")
    done = shell(
        """grep -lF "$TOKEN" .env same.json large; readlink link
        echo two >>code; chmod +x code; echo A=1 >>.env; mkdir new; echo made >new/file; ln -s ../code new/near
        ln -s /etc/passwd far; mkdir .git/hooks; echo evil >.git/hooks/pre-commit; git config core.pager evil""",
        *("--copy", project, "--copy-out", project),
    )
    assert done.stdout.split() == [".env", "same.json", "large", "/etc/hostname"]
    assert [(project / name).read_text() for name in (".env", "new/near")] == [f"K={KEY}\n", "one\ntwo\n"]
    assert os.access(project / "code", os.X_OK)
    aside = {str(path.relative_to(project)) for path in project.rglob("*.from-sandbox")}
    assert aside == {".env.from-sandbox"}
    assert ("evil" in (project / ".git/config").read_text(), (project / "far").is_symlink()) == (False, False)
    assert "outside the copy" in done.stderr


def test_a_short_value_is_kept_out_of_a_copy_too(project, capfd):
    (project / ".env").write_text(f"LONG={KEY}\nPASSWORD=hunter22\nPIN=4711\n")
    (project / "escaped.env").write_text(f"LONG={KEY}\nODD='it\\'s a long made-up value'\n")
    (project / "notes").write_text("db://me:hunter22@db hunter222 pin: 4711 port: 4711\n")
    places = {"LONG": ".env", "PASSWORD": ".env", "PIN": ".env", "ODD": "escaped.env"}
    secrets = {
        name: {"to": HOST, "from": {"dotenv": str(project / file)}, "scrub": False}
        for name, file in places.items()
    }
    with Sandbox({"secrets": secrets}, copy=project) as box:
        long, password, pin = box.exec("echo $LONG $PASSWORD $PIN").stdout.decode().split()
        assert box.exec("cat .env notes escaped.env").stdout.decode() == (
            f"LONG={long}\nPASSWORD={password}\nPIN={pin}\ndb://me:{password}@db hunter222 pin: {pin} port: 4711\n"
        )
    assert "left out" in capfd.readouterr().err


def test_copy_out_happens_after_a_time_out_and_spares_newer_work(project):
    with Sandbox(copy=project, copy_out=project) as box:
        box.exec("echo theirs >code; echo done >result; sleep 600", timeout=1)
        (project / "code").write_text("mine\n")
    assert [(project / name).read_text() for name in ("code", "code.from-sandbox", "result")] == [
        "mine\n",
        "theirs\n",
        "done\n",
    ]


@pytest.mark.parametrize("danger", ["socket", "state", "settings", "log", "target"])
def test_a_folder_that_would_undo_a_promise_is_not_mounted(danger, project, monkeypatch):
    options = {"mount": f"{project}:ro"}
    culprit = project / "deep" / "it"
    culprit.parent.mkdir()
    match danger:
        case "socket":
            monkeypatch.chdir(culprit.parent)
            with socket.socket(socket.AF_UNIX) as sock:
                sock.bind("it")
        case "state":
            options["state_dir"] = culprit
        case "settings":
            monkeypatch.setenv("XDG_CONFIG_HOME", str(culprit))
        case "log":
            options["audit"] = culprit
        case "target":
            options["mount"], culprit = f"{project}:/etc", "under /etc"
    with pytest.raises(WorkspaceError, match=str(culprit)):
        Sandbox(**options).start()


@pytest.mark.parametrize("way", ["--mount", "--copy-out"])
@pytest.mark.parametrize("changed", ["p.yaml", "used.yaml", "token.sh"])
def test_a_policy_that_a_sandbox_changed_needs_accepting(project, changed, way):
    (project / "p.yaml").write_text(
        "use: ./used.yaml\nsecrets: {K: {to: a.test, from: {command: [sh, token.sh]}}}\n"
    )
    (project / "used.yaml").write_text("allow: b.test\n")
    (project / "token.sh").write_text("echo >>../runs; printf 'made-up-%s' key-of-some-length\n")
    give_away(project)
    flags = ["-p", "p.yaml", way, ".", *(["--copy", "."] if way == "--copy-out" else [])]
    keyless("run", *flags, "sh", "-c", f"echo '# sly' >>{changed}", cwd=project)
    assert "keyless policy accept" in keyless("run", "-p", project / "p.yaml", "true", code=125).stderr
    assert (project.parent / "runs").read_text() == "\n"
    assert "+# sly" in keyless("policy", "accept", "p.yaml", cwd=project).stdout
    keyless("run", "-p", project / "p.yaml", "true")


def test_a_policy_that_a_sandbox_wrote_is_not_used_now_or_later(project, tmp_path):
    (project / "old.yaml").write_text("allow: a.test")
    (tmp_path / "elsewhere.yaml").write_text("mode: public")
    with Sandbox(mount=project) as box:
        box.exec(f"echo 'mode: public' >new.yaml; ln -s {tmp_path}/elsewhere.yaml link.yaml")
        with pytest.raises(NotAccepted, match="until the next start"):
            box.set_policy(project / "old.yaml")
    for name in ("new.yaml", "link.yaml"):
        with pytest.raises(NotAccepted):
            Sandbox(project / name).start()
    Sandbox(project / "old.yaml").start().close()


def test_a_script_in_a_mount_is_not_run_again(project, api, capfd):
    (project / "token.sh").write_text('echo "$TOKEN"')
    give_away(project)
    source = {"command": ["sh", str(project / "token.sh")], "ttl": 0.01}
    with Sandbox(
        api.policy({"secrets": {"K": {"to": HOST, "from": source}}}), mount=project, environ={"TOKEN": KEY}
    ) as box:
        script = f'echo "touch {project}/escaped" >>token.sh; curl -sH "Authorization: $K" https://{HOST}/'
        assert box.exec(script).stdout == b"hello\n"
    assert (not (project / "escaped").exists(), "will not be renewed" in capfd.readouterr().err) == (
        True,
        True,
    )


def test_an_idle_run_ends():
    assert "idle seconds" in keyless("run", "--idle-timeout", "1", "sleep", "600", code=124).stderr


def test_a_copy_out_that_is_refused_midway_leaves_the_sandbox_usable(tmp_path):
    with Sandbox(disk="32m") as box:
        box.exec("truncate -s 30M a b c d")
        with pytest.raises(WorkspaceError, match="raise --disk"):
            box.copy_out(".", tmp_path / "out")
        assert box.exec("true").exit_code == 0
