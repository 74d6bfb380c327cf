"""Which program made a connection, and which commands ran."""

from tests.support.cli import json_lines


def test_rows_name_their_program_and_commands_are_recorded(box):
    box.exec("curl -s https://open.example.test/open; curl -s http://refused.test")
    box.exec(
        ["python3", "-c", "import urllib.request as u; u.urlopen('https://open.example.test/open')"],
        env={"A": "unsaid"},
    )
    box.exec("curl -s https://open.example.test/open", user="root")
    assert [row.get("program") for row in box.egress() if row["kind"] == "http"] == [
        "curl",
        "curl",
        "python3",
        "curl",
    ]
    (summary,) = json_lines("log", "summary", "--json")
    assert [(each["user"], "open.example.test" in each["command"]) for each in summary["commands"]] == [
        ("", True),
        ("", True),
        ("root", True),
    ]
    assert "unsaid" not in box.audit_log.read_text()
