import csv
import json
import re
import subprocess
from contextlib import closing

import pytest

from keyless_gateway.audit.reader import read_rows
from keyless_policies.decide import Judge, Request
from keyless_policies.load import load_policy
from tests.support.cli import KEYLESS, json_lines, keyless, output_and_peak
from tests.support.logs import TAMPERINGS, add, add_many, log_at, new_run, tamper

HOSTILE = [
    "=cmd|' /C calc'!A0",
    " +1",
    "@x",
    "a;-2",
    "\x1b[2J\u202e",
    "<img src=x onerror=alert(1)>",
    'a"]\nmode: public #',
]


@pytest.fixture
def run():
    with new_run(command=["agent"]) as log:
        add(log, "old.test", time="2020-01-01T00:00:00.000Z")
        add(log, "api.a.test", secrets=["K"], method="POST", path="/echo", scrubbed=2, sent=6_000_000)
        add(log, "thief.test", "secret_misdirected", carried=["K"])
        add(log, "api.a.test", "foreign_credential")
        add(
            log,
            "nbswy3dpeb3w64tmmqqgc3tfnz2a.b.test",
            "not_allowed",
            kind="dns",
            method=None,
            path=None,
            port=None,
        )
    return log.path


@pytest.mark.parametrize(
    ("flags", "positions"),
    [
        (["--denied"], [2, 3, 4]),
        (["--host", "*.A.test"], [1, 3]),
        (["--host", "old.test", "--host", "thief.test:443"], [0, 2]),
        (["--secret", "k"], [1, 2]),
        (["--since", "1h", "--denied", "--host", "api.a.test"], [3]),
        (["--since", "2020-01-01T01:00+01:00"], [0, 1, 2, 3, 4]),
        (["--since", "2020-01-02"], [1, 2, 3, 4]),
    ],
)
def test_filters(run, flags, positions):
    rows = list(read_rows(run))
    assert json_lines("log", "--json", *flags) == [rows[position] for position in positions]


def test_the_summary_puts_findings_first(run):
    (summary,) = json_lines("log", "summary", "--json")
    assert [(each["kind"], each["host"].split(".")[-2]) for each in summary["findings"]] == [
        ("misdirected secret", "thief"),
        ("foreign credential", "a"),
        ("scrubbed echo", "a"),
        ("odd DNS name", "b"),
        ("large upload", "a"),
    ]
    assert summary["hosts"][0] == {
        "host": "api.a.test",
        "requests": 2,
        "refused": 1,
        "sent": 6_000_000,
        "received": 20,
    }
    assert re.search(r"(?s)^Sealed.*FINDING.*\nK +api.a.test +1 +6.0 MB", keyless("log", "summary").stdout)


def test_verify_needs_only_the_public_key(run, tmp_path):
    (tmp_path / "key.pem").write_text(keyless("log", "key").stdout)
    elsewhere = {"KEYLESS_STATE_DIR": str(tmp_path / "none")}
    assert keyless("log", "verify", run, "--key", tmp_path / "key.pem", env=elsewhere).stdout.startswith(
        "sealed"
    )
    assert "--key" in keyless("log", "verify", run, env=elsewhere, code=2).stderr
    run.write_bytes(run.read_bytes().replace(b"thief", b"angel"))
    assert "record 5 was edited" in keyless("log", "verify", code=1).stdout


def test_runs_are_listed_named_and_pruned(run):
    with new_run(), new_run() as unnamed:
        pass
    keyless("log", "name", run.stem[-6:], "the-good-one")
    assert len(json_lines("log", "the-good-one", "--json")) == 5
    assert unnamed.path.name in keyless("log", "verify", "last").stdout
    assert "--keep" in keyless("log", "prune", code=2).stderr
    assert "deleted 0" in keyless("log", "prune", "--older-than", "1d").stderr
    with new_run():
        keyless("log", "prune", "--keep", "0")
        assert [(each["name"], each["state"]) for each in json_lines("log", "ls", "--json")] == [
            ("the-good-one", "ended"),
            (None, "running"),
        ]
    assert not unnamed.path.exists()


def test_follow_shows_an_open_stream_then_its_end_and_stops_with_the_run():
    with new_run() as log:
        number = add(log, record="begin")
        assert "[open]" in keyless("log").stdout
        follower = subprocess.Popen([KEYLESS, "log", "--follow", "--json"], stdout=subprocess.PIPE)
        assert json.loads(follower.stdout.readline())["ms"] is None
        log.write({"type": "end", "id": number, "ms": 5, "status": 200})
    assert (json.loads(follower.communicate()[0])["status"], follower.returncode) == (200, 0)


def test_hostile_text_stays_text_everywhere(tmp_path):
    with new_run(command=HOSTILE) as log:
        for text in HOSTILE:
            add(log, text, "not_allowed", method=text, path=text, carried=[text])
            add(log, path=f"/{text}", scrubbed=1)
    outputs = [
        keyless(*words).stdout for words in (["log"], ["log", "summary"], ["log", "ls"], ["log", "--csv"])
    ]
    outputs.append(learned := keyless("policy", "learn", "--paths").stdout)
    assert all(line.isprintable() for output in outputs for line in output.split("\n"))
    for delimiter in ",;":
        table = list(csv.reader(outputs[3].splitlines(), delimiter=delimiter))
        assert len(table) == 2 * len(HOSTILE) + 1
        assert not any(cell.strip().startswith(("=", "+", "-", "@")) for row in table for cell in row)
    policy = load_policy(tmp_path / "p.yaml", content=learned.encode())
    assert (policy.mode, {rule.host.text for rule in policy.allow}) == ("allowlist", {"a.test:443"})
    assert all(Judge(policy).decide(Request("a.test", 443, "GET", f"/{text}")).allowed for text in HOSTILE)


@pytest.mark.xdist_group("million")
@pytest.mark.parametrize(
    ("words", "expected"),
    [(["--denied", "--host", "h70.test"], "/70 "), (["summary"], "(others)"), (["verify"], "sealed")],
)
def test_a_million_records_are_read_in_bounded_memory(million, words, expected, record_property):
    key = ["--key", million.key] * (words == ["verify"])
    output, peak = output_and_peak("log", *words, million.path, *key)
    record_property("peak_megabytes", peak / 1e6)
    assert (expected in output, peak < 200e6) == (True, True)


@pytest.mark.parametrize("kind", TAMPERINGS)
def test_every_view_tells_of_tampering_and_shows_the_good_rows(kind):
    with new_run() as log:
        add_many(log, 5, hosts=5)
    tamper(log.path, kind)
    state = TAMPERINGS[kind][1]
    for words in ([], ["summary"], ["--csv"], ["--all", "--json"]):
        done = keyless("log", *words, code=int(state == "tampered"))
        said = done.stderr if words[-1:] in (["--csv"], ["--json"]) else done.stdout
        assert (f"this log is {state}" in said.lower(), "h4.test" in done.stdout) == (True, True)
    assert json_lines("log", "ls", "--json")[0]["state"] == {"unsealed": "crashed"}.get(state, state)


def test_nothing_is_learned_from_a_tampered_log():
    with new_run() as log:
        add_many(log, 5, hosts=5)
    tamper(log.path, "chained anew")
    assert keyless("policy", "learn", code=2).stdout == ""


def test_another_machines_log_is_read_and_not_called_whole(run, tmp_path):
    with closing(log_at(tmp_path / "theirs")) as log:
        add(log)
    assert "signed with another key" in keyless("log", log.path).stdout
    assert (
        "unverified"
        in keyless("log", "summary", run, env={"KEYLESS_STATE_DIR": str(tmp_path / "none")}).stdout
    )


def test_all_searches_every_run_or_one_sandboxs_starts():
    ids = []
    for name in ("dev", None, "dev"):
        with new_run(name=name) as log:
            add(log, secrets=["K"], program="git")
            add(log, "b.test")
        ids.append(log.path.stem)
    log.path.with_name("20200101-000000-0.jsonl").symlink_to("gone")
    done = keyless("log", "--all", "--secret", "k", "--since", "7d")
    assert (
        [line.split()[0] for line in done.stdout.splitlines()[1:4]],
        "was not searched" in done.stderr,
    ) == (ids, True)
    assert [row["run"] for row in json_lines("log", "--all", "dev", "--program", "Git", "--json")] == ids[::2]
    tamper(log.path, "no header")
    assert "TAMPERED" in keyless("log", "summary", "--all", "dev", code=1).stdout


def test_the_summary_totals_what_was_done():
    with new_run() as log:
        for cost in (0.5, 0.25, None):
            add(log, model="m", tokens={"input": 10, "output": 1}, cost_usd=cost, program="node")
        add(log, path="/a.git/git-receive-pack", refs=["refs/heads/a"], answered_by="me")
        add(log, "a.test", "tool_refused", tool="drop")
        log.note("exec", command="make test")
    (summary,) = json_lines("log", "summary", "--json")
    assert {
        name: [tuple(row.values()) for row in summary[name]]
        for name in ("models", "pushes", "tools", "answers")
    } == {
        "models": [("m", 3, 0, 30, 3, 0.75, 1)],
        "pushes": [("a.test/a.git", "refs/heads/a", 1, 0)],
        "tools": [("a.test", "drop", 1, 1)],
        "answers": [("GET a.test/a.git/git-receive-pack", "allow", "me", 1)],
    }
    assert re.search(
        r"(?s)PROGRAM \(AS CLAIMED\).*node.*\$0.7500.*make test", keyless("log", "summary").stdout
    )
