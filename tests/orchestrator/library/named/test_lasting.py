"""What a named sandbox keeps from one start to the next, and what can be done with one that runs."""

import json
import os
import signal
from urllib.request import urlopen

import pytest

from keyless.library.named.remembering import without_secrets
from tests.support.cli import json_lines, keyless
from tests.support.pki import HOST, KEY
from tests.support.terminal import in_terminal
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("named_removed")


def shell(script, name="dev"):
    return keyless("exec", name, "--", "sh", "-c", script).stdout


def test_up_alone_brings_back_the_same_sandbox_with_its_counts(api, tmp_path, isolated):
    def up(*flags, **options):
        return keyless("up", "dev", *flags, env={"TOKEN": KEY}, **options).stderr

    api.policy({"secrets": {"TOKEN": {"to": {"host": HOST, "limit": {"total": 2}}}}})
    (tmp_path / "seed").mkdir()
    fetch = f'echo $A $B $PASSWORD; curl -so /dev/null -w "%{{http_code}}" -H "Authorization: $TOKEN" https://{HOST}/'
    up(
        "-p",
        "policy.yaml",
        "--copy",
        "seed",
        "-e",
        "A=1",
        "-e",
        "PASSWORD=hunter2",
        "--memory",
        "1g",
        cwd=tmp_path,
    )
    assert (shell(fetch), "is up" in up()) == ("1 hunter2\n200", True)
    (record,) = isolated.glob("state/sandboxes/*/record.json")
    assert not any(value in record.read_text() for value in (KEY, "hunter2"))
    os.kill(json_lines("ps", "--json")[0]["owner"], signal.SIGKILL)
    (tmp_path / "seed").rmdir()
    eventually(lambda: json_lines("ps", "--json")[0]["state"] == "stopped")
    assert ("--env PASSWORD was not remembered" in up(), shell(fetch)) == (True, "1\n200")
    keyless("stop", "dev")
    said = up("--memory", "2g", "-e", "B=2", "--forget", "copy")
    assert "changed: --env A=1 --env B=2 (was A=1), --memory 2g (was 1g), no longer --copy" in said
    assert "--env PASSWORD was not remembered" in said
    assert shell(fetch) == "1 2\n403"
    keyless("stop", "dev")
    assert ("no longer --policy" in up("--reset"), shell("echo $A $TOKEN")) == (True, "\n")


def test_a_lasting_home_gets_what_is_new_and_keeps_what_the_sandbox_wrote(isolated, unique):
    def up(version, *flags):
        (folder / "mine.yaml").write_text(f"""
            install: "echo {version} | tee ~/tool ~/edited # {unique}"
            files: {{a.json: '{{"ours": {version}}}', notes: "{version}", same: same}}
            interactive: [sh]
            prompt: [sh, -c, "${{PROMPT}}"]
        """)
        keyless("stop", "dev", code=2 * (version == 1))
        keyless("up", "dev", "--agent", "mine", *flags)

    (folder := isolated / "config" / "keyless" / "agents").mkdir(parents=True)
    up(1, "--root")
    shell("""cd; echo mine | tee edited notes same; echo '{"theirs": 1}' >a.json""")
    up(2, "--no-root")
    shell("echo again >~/notes")
    up(3)
    done = keyless(
        "exec", "dev", input="cd; touch same; cat tool edited notes notes.from-sandbox* same a.json"
    )
    assert done.stdout.startswith("3\nmine\n3mine\nagain\nmine\n{")
    assert json.loads(done.stdout[done.stdout.index("{") :]) == {"theirs": 1, "ours": 3}


@pytest.mark.parametrize(
    ("given", "forgotten"),
    [
        (
            {
                "env": {"URL": "postgres://postgres:dev@db", "K": "${TOKEN}", "ID": "7"},
                "service": ["db=pg,DB_PASSWORD=dev"],
            },
            [],
        ),
        ({"install": ["pip install x==1"], "service": ["a=b@sha256:" + "0a1b" * 16]}, []),
        (
            {"env": {"URL": "https://me:Hunter2x@a.test"}, "setup": [f"gh auth login {KEY}"]},
            ["env URL", "setup"],
        ),
        ({"services": {"a": {"environment": {"API_KEY": "Zq8Xw3"}}}, "policy": None}, ["policy", "services"]),
        (
            {"env": {"MAX_TOKENS": "4096", "A_PASSWORD": "$uper3!x", "B_PASSWORD": "correcthorse"}},
            ["env A_PASSWORD", "env B_PASSWORD"],
        ),
        *(
            ({"setup": [f"a {each}", "mkdir -p b"]}, ["setup"])
            for each in ("-pS3cr3t", "-u bob:Xk29", "--password Xk29")
        ),
    ],
)
def test_what_could_be_a_secret_is_not_remembered(given, forgotten):
    assert without_secrets(given)[1] == forgotten


def test_a_masked_password_stays_the_same_when_another_is_added(project):
    seen = []
    for before in ("", "OTHER_TOKEN=made-up\n"):
        (project / ".env").write_text(f"{before}DB_PASSWORD=s3cretpassw0rd\n")
        keyless("up", "dev", "--mount", project)
        seen.append(shell("grep DB_ .env"))
        keyless("stop", "dev")
    assert (seen[0], "masked-by-keyless" in seen[0]) == (seen[1], True)


def test_a_run_with_no_name_is_listed_and_can_be_reached_and_stopped(background):
    owner = background("echo here >file; python3 -um http.server 8000 >/dev/null & sleep 1; echo ready; wait")
    (row,) = json_lines("ps", "--json")
    assert (row["named"], row["owner"], row["run"] in keyless("ps").stdout) == (False, owner.pid, True)
    address = keyless("port", row["run"], "0:8000").stdout.strip()
    assert urlopen(f"{address}/file").read().decode() == shell("cat file", row["run"][-7:]) == "here\n"
    assert keyless("port", row["run"]).stdout == f"8000 {address}\n"
    keyless("stop", row["run"])
    assert (owner.wait(60), json_lines("ps", "--json")) == (143, [])
    assert "served   port 8000 (1)" in owner.stderr.read()


def test_a_terminals_abilities_pass_in_and_it_is_restored_when_the_sandbox_stops():
    keyless("up", "dev")
    script = (
        r"printf '\033[?1049h\033[?25l\033[?2004;1000h\033[?1000l\033[>1u'; echo $COLORTERM-$TERM; sleep 600"
    )
    with in_terminal(
        "exec", "dev", "--", "sh", "-c", script, env={"COLORTERM": "truecolor", "TERM": "xterm-kitty"}
    ) as terminal:
        terminal.read_until("truecolor-xterm-256color")
        keyless("stop", "dev")
        terminal.process.wait(60)
        assert (
            os.read(terminal.controller, 4096)
            .lstrip()
            .startswith(b"\x1b[<1u\x1b[?2004l\x1b[?1049l\x1b[?25h\x1b[0m")
        )
