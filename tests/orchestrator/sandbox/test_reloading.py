import json

import pytest

from keyless import Sandbox
from tests.support.cli import keyless
from tests.support.waiting import eventually

PROBE = "curl -so /dev/null -w '%{http_code}' https://other.example.test/open"


def events(box, name):
    return [
        record
        for record in map(json.loads, box.audit_log.read_text().splitlines())
        if record.get("event") == name
    ]


def test_a_refusal_is_allowed_without_a_restart(box, policy):
    assert box.exec(PROBE).stdout == b"403"
    keyless("policy", "allow", policy, "other.example.test")
    (event,) = eventually(lambda: events(box, "policy"))
    assert (box.exec(PROBE).stdout, str(policy) in event["files"]) == (b"200", True)


@pytest.mark.parametrize(
    ("text", "why"),
    [("alow: []", "did you mean allow"), ("", "half written"), ("allow: [a.te", "not valid YAML")],
)
def test_a_broken_edit_keeps_the_old_policy_and_says_why(box, policy, text, why, capfd):
    good = policy.read_text()
    policy.write_text(text)
    (event,) = eventually(lambda: events(box, "policy_rejected"))
    assert (why in event["error"], why in capfd.readouterr().err) == (True, True)
    assert box.exec("curl -s https://open.example.test/open").stdout == b"open\n"
    policy.write_text(good.replace("open.", "other."))
    eventually(lambda: box.exec(PROBE).stdout == b"200")


def test_a_file_that_is_still_open_is_not_applied(box, policy):
    with policy.open("w") as file:
        print("mode: public", file=file, flush=True)
        box.exec("sleep 1.5")
        assert events(box, "policy") == []
        print("deny: other.example.test", file=file)
    eventually(lambda: events(box, "policy"))
    assert box.exec(PROBE).stdout == b"403"


def test_a_policy_in_a_writable_mount_is_never_read_again(api, tmp_path):
    (folder := tmp_path / "project").mkdir()
    policy = api.policy({}).rename(folder / "p.yaml")
    with Sandbox(policy, mount=folder, root=True) as box:
        box.exec("""sed -i 's/^{/{"mode": "public",/' p.yaml; sleep 1.5""")
        assert ('"public"' in policy.read_text(), box.exec(PROBE).stdout, events(box, "policy_rejected")) == (
            True,
            b"403",
            [],
        )
