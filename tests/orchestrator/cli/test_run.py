import signal

import pytest

from tests.support.cli import json_lines, keyless


def test_a_missing_command_exits_with_127():
    done = keyless("run", "--", "nonesuch", code=127)
    assert ("nonesuch: not found" in done.stderr, done.stdout) == (True, "")


def test_a_closed_stdout_ends_the_command(background):
    owner = background("echo ready; exec yes")
    owner.stdout.close()
    assert owner.wait(60) == 141


def test_a_background_child_does_not_hold_the_run_open():
    assert keyless("run", "--", "sh", "-c", "sleep 600 & echo done").stdout == "done\n"


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_signals_are_forwarded(background, name):
    owner = background(f"trap 'echo caught; exit 9' {name}; echo ready; sleep 600 & wait")
    owner.send_signal(getattr(signal, f"SIG{name}"))
    assert (owner.stdout.readline(), owner.wait(60), owner.containers()) == ("caught\n", 9, {})


def test_the_third_interrupt_ends_a_command_that_ignores_them(background):
    owner = background("trap 'echo ignored' INT; echo ready; while :; do sleep 1; done")
    for _ in range(2):
        owner.send_signal(signal.SIGINT)
        assert owner.stdout.readline() == "ignored\n"
    owner.send_signal(signal.SIGINT)
    assert (owner.wait(60), owner.containers()) == (130, {})


def test_a_long_temporary_path_and_a_named_log_work(tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    keyless(
        "run", "--audit", "a.jsonl", "curl", "-s", "http://a.test/", env={"TMPDIR": str(folder)}, cwd=tmp_path
    )
    assert json_lines("log", "--json") == json_lines("log", tmp_path / "a.jsonl", "--json") != []
    assert list(folder.iterdir()) == []
