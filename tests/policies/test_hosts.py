import idna
import pytest
from hypothesis import given, strategies as st

from keyless_policies.hosts import HostPattern, canonical_host

labels = st.lists(st.sampled_from(["a", "b", "ab", "a-b", "x_y", "bücher"]), min_size=1, max_size=4)


def ascii_name(parts):
    return ".".join(part if part.isascii() else idna.encode(part).decode() for part in parts)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("Example.COM.", "example.com"),
        ("BÜCHER.example", "xn--bcher-kva.example"),
        ("straße.example", "xn--strae-oqa.example"),
        ("\uff45xample\u3002com", "example.com"),
        ("2130706433", "127.0.0.1"),
        ("0x7f.1", "127.0.0.1"),
        ("0177.0.0.01", "127.0.0.1"),
        ("[::FFFF:10.0.0.1]", "10.0.0.1"),
        ("2001:DB8:0::1", "2001:db8::1"),
    ],
)
def test_each_spelling_has_one_canonical_form(text, canonical):
    assert canonical_host(text) == canonical


@pytest.mark.parametrize(
    "text",
    [
        "",
        ".",
        "a..b",
        "a.b..",
        "a b",
        "a.test\n",
        "a\0.test",
        "a/b",
        "u@a",
        "1.2.3.4.5",
        "fe80::1%eth0",
        "a" * 64,
    ],
)
def test_what_is_not_a_host_is_refused(text):
    with pytest.raises(ValueError, match="not a host"):
        canonical_host(text)


@given(st.text(max_size=20) | st.text("ab.:[]0x1fü-", max_size=12))
def test_the_canonical_form_is_stable(text):
    try:
        host = canonical_host(text)
    except ValueError:
        return
    assert canonical_host(host) == host
    assert host.isascii()


@given(labels, labels, st.booleans(), st.sampled_from([str.upper, str.lower, lambda name: name + "."]))
def test_patterns_match_on_label_boundaries_in_any_spelling(base, name, below, respell):
    pattern = HostPattern.parse("*." * below + respell(ascii_name(base)))
    expected = (len(name) > len(base) and name[-len(base) :] == base) if below else name == base
    assert pattern.matches(canonical_host(respell(ascii_name(name))), 443) == expected


@pytest.mark.parametrize(
    ("pattern", "host", "port", "expected"),
    [
        ("a.test", "a.test", 80, True),
        ("a.test", "a.test", 8443, False),
        ("a.test:8443", "a.test", 443, False),
        ("a.test:*", "a.test", 9, True),
        ("10.0.0.0/8:5000", "10.1.2.3", 5000, True),
        ("10.0.0.0/8", "10.example.test", 443, False),
        ("[fd00::/8]:81", "fd00::1", 81, True),
        ("fd00::1", "fd00::1", 443, True),
    ],
)
def test_ports_and_ranges(pattern, host, port, expected):
    assert HostPattern.parse(pattern).matches(host, port) == expected
