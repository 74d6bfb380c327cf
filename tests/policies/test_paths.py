import posixpath
import re
from itertools import product
from urllib.parse import unquote, urljoin, urlsplit

import pytest
from hypothesis import given, settings, strategies as st

from keyless_policies.decide import Judge, Request
from keyless_policies.load import load_policy
from keyless_policies.paths import PathPattern


def paths_of(*segments, most=4):
    return st.lists(st.sampled_from(segments), min_size=1, max_size=most).map(
        lambda parts: "/" + "/".join(parts)
    )


patterns = paths_of("a", "b", "ab", "*", "**", "a*", "*b", "a*b", most=3)
SAMPLES = ["/" + "/".join(parts) for n in range(1, 5) for parts in product(["a", "b", "ab"], repeat=n)]


def oracle(pattern, path):
    def segment(part):
        return "(/[^/]*)*" if part == "**" else "/" + "(?=[^/])" * ("*" in part) + part.replace("*", "[^/]*")

    return bool(re.fullmatch("".join(map(segment, pattern.split("/")[1:])), path))


def decide(path, **policy):
    return Judge(load_policy(policy)).decide(Request("a.test", 443, "GET", path))


def on(*paths):
    return [{"host": "a.test", "paths": list(paths)}]


@settings(max_examples=500)
@given(patterns, paths_of("a", "b", "ab", "aab", "", most=5))
def test_matching_agrees_with_a_regular_expression(pattern, path):
    assert PathPattern.parse(pattern).matches(path) == oracle(pattern, path)


@settings(max_examples=300)
@given(patterns, patterns)
def test_overlap_and_cover_agree_with_matching(one, other):
    left, right = ({path for path in SAMPLES if oracle(each, path)} for each in (one, other))
    assert PathPattern.parse(one).overlaps(PathPattern.parse(other)) == bool(left & right)
    assert right <= left or not PathPattern.parse(one).covers(PathPattern.parse(other))


SERVERS = [
    lambda path: path,
    unquote,
    lambda path: urlsplit(urljoin("http://h/", "." + path)).path,
    lambda path: posixpath.normpath("/" + unquote(path).lstrip("/")),
    lambda path: posixpath.normpath("/" + re.sub(";[^/]*", "", unquote(path)).lstrip("/")),
    lambda path: posixpath.normpath("/" + unquote(path).replace("\\", "/").lstrip("/")),
    lambda path: posixpath.normpath("/" + unquote(unquote(path)).lstrip("/")),
]
TRICKS = (
    "open",
    "admin",
    "..",
    ".",
    "",
    "%2e%2e",
    "%252e%252e",
    "..;x",
    "admin;x",
    "%61dmin",
    "..%2fadmin",
    "..\\admin",
)


@settings(max_examples=1000)
@given(paths_of(*TRICKS))
def test_no_server_reads_an_allowed_path_as_a_forbidden_one(path):
    if decide(path, allow=on("/open/**")).allowed:
        assert all(oracle("/open/**", server(path)) for server in SERVERS)
    if decide(path, mode="public", deny=on("/admin/**")).allowed:
        assert not any(oracle("/admin/**", server(path)) for server in SERVERS)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/open/x?next=/../admin", "allowed_by_rule"),
        ("/open/@scope%2fname", "allowed_by_rule"),
        ("/open/a/../b;v=1//c", "allowed_by_rule"),
        ("/open/../admin", "ambiguous_path"),
        ("/admin/../open/x", "ambiguous_path"),
        ("/open/secret#x", "ambiguous_path"),
        ("/open/secret%00.png", "ambiguous_path"),
        ("/open/SECRET/", "denied_by_rule"),
        ("/opened", "not_allowed"),
        ("/projects/acme%2frepo/issues", "allowed_by_rule"),
        ("/projects/acme/repo/issues", "ambiguous_path"),
        ("/caf%C3%A9", "allowed_by_rule"),
    ],
)
def test_a_path_is_refused_only_where_the_reading_changes_the_verdict(path, reason):
    allow = on("/open/**", "/projects/acme%2Frepo/**", "/café")
    assert decide(path, allow=allow, deny=on("/open/secret")).reason == reason


def test_a_hostile_path_does_not_take_exponential_time():
    assert not PathPattern.parse("/**/a" * 20 + "/*a*a*a*a*a*a*b").matches("/a" * 2000 + "a" * 4000)
