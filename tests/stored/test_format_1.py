"""What commit bbc506b wrote, and what it read back from that. These files never change."""

import json
from pathlib import Path

from tests.support.cli import json_lines, keyless

STORED = Path(__file__).with_name("format-1")
LOG, POLICY = STORED / "audit.jsonl", STORED / "policy.yaml"


def test_a_log_verifies_and_reads_as_it_did():
    assert "sealed" in keyless("log", "verify", LOG, "--key", STORED / "audit.pub").stdout
    rows = list(map(json.loads, (STORED / "rows.jsonl").read_text().splitlines()))
    assert json_lines("log", LOG, "--json") == rows
    summary = json.loads(keyless("log", "summary", LOG, "--json").stdout)
    assert summary | json.loads((STORED / "summary.json").read_text()) == summary


def test_a_policy_with_every_key_judges_as_it_did():
    assert keyless("policy", "test", POLICY).stdout == "11 passed, 0 failed\n"
    replay = keyless("policy", "check", POLICY, "--against", LOG).stdout
    assert "0 requests would now be allowed, and 0 refused" in replay
