import pytest

from keyless_policies.editing import with_allowed
from keyless_policies.errors import PolicyError
from keyless_policies.load import load_policy
from keyless_policies.warnings import find_warnings


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# only\n", "# only\nallow:\n  - n.test\n"),
        ("mode: public\n# end", "mode: public\n# end\nallow:\n  - n.test\n"),
        ("allow:  # é\n  # - x\ndeny: []\n", "allow:  # é\n  - n.test\n  # - x\ndeny: []\n"),
        (
            "allow:\n-   a.test  # why\n\n# next\ndeny: []\n",
            "allow:\n-   a.test  # why\n-   n.test\n\n# next\ndeny: []\n",
        ),
        (
            "allow:\n    - host: a.test\n      paths:\n      - /a\n",
            "allow:\n    - host: a.test\n      paths:\n      - /a\n    - n.test\n",
        ),
        ("allow: [ a.test, ]  # why\n", "allow: [ a.test, n.test, ]  # why\n"),
        ("allow: []\n", "allow: [n.test]\n"),
        ("allow: 'a.test'\n", "allow: ['a.test', n.test]\n"),
        (
            "allow:\n  host: a.test\n  methods: GET  # x\n",
            "allow:\n  - host: a.test\n    methods: GET  # x\n  - n.test\n",
        ),
        ('{"mode": "none"}\n', '{"allow": ["n.test"], "mode": "none"}\n'),
    ],
)
def test_a_rule_is_added_and_all_else_stays(before, after, newline, mark):
    before, after = ((mark + text.replace("\n", newline)).encode() for text in (before, after))
    assert with_allowed(before, "p.yaml", ["n.test"]) == after


def test_a_list_that_a_secret_shares_is_not_widened():
    with pytest.raises(PolicyError, match="by hand"):
        with_allowed(b"allow: &all [a.test]\nsecrets: {K: {to: *all}}\n", "p.yaml", ["n.test"])


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"allow": ["*.a.test", {"host": "x.a.test", "methods": "GET"}]}, "is shadowed"),
        ({"allow": ["a.test", "A.test"]}, "is shadowed"),
        ({"allow": ["a.test", "b.test"], "deny": "a.test"}, "never matches: the deny rule"),
        ({"allow": "a.test", "deny": "b.test"}, "would otherwise be allowed"),
        ({"allow": "a.test", "mode": "none"}, "mode is none"),
        ({"secrets": {"K": {"to": "*.a.test"}}}, "Name its hosts"),
        (
            {"allow": {"host": "a.test", "paths": "/v1/**"}, "secrets": {"K": {"to": "a.test"}}},
            "methods and paths",
        ),
    ],
)
def test_a_doubtful_rule_gets_one_warning(policy, words):
    (warning,) = find_warnings(load_policy(policy))
    assert words in warning


def test_a_sound_policy_gets_none():
    allow = ["*.a.test", {"host": "x.a.test", "private": True}]
    assert (
        list(find_warnings(load_policy({"use": ["github", "codex"], "allow": allow, "deny": "y.a.test"})))
        == []
    )


def test_an_error_shows_its_line_unless_that_could_hold_a_key(tmp_path):
    with pytest.raises(PolicyError, match=r"did you mean allow\?\n  2 \| alow: \[a.test\]"):
        load_policy(tmp_path / "p.yaml", content=b"\nalow: [a.test]")
    with pytest.raises(PolicyError) as caught:
        load_policy(tmp_path / "p.yaml", content=b"secrets:\n  K:\n    value: hunter2")
    assert "hunter2" not in str(caught.value)
