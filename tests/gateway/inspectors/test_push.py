import gzip
import json

import pytest

from tests.support import pki
from tests.support.bench import gateway
from tests.support.calls import NEW, OLD, packets, post, push_of
from tests.support.pki import HOST, KEY

POLICY = {"allow": [HOST, {"host": HOST, "push": ["agent/**", "refs/tags/v*"]}]}
PATH, GOOD, MAIN = "/a.git/git-receive-pack", "refs/heads/agent/a/b", "refs/heads/main"
SIGNED = packets("push-cert\0", "certificate version 0.1\n", "\n", f"{OLD} {NEW} {MAIN}\n", "push-cert-end\n")
PUSHES = {
    "allowed": (push_of(GOOD, "refs/tags/v1"), None),
    "one wrong": (push_of(GOOD, MAIN), "push_refused"),
    "deletion": (push_of(f":{GOOD}"), "push_refused"),
    "a tag named as a branch": (push_of("refs/tags/agent/a"), "push_refused"),
    "other case": (push_of("refs/heads/Agent/a"), "push_refused"),
    "dots": (push_of("refs/heads/agent/../main"), "bad_request"),
    "signed": (SIGNED, "push_refused"),
    "after a shallow line": (packets(f"shallow {OLD}", f"{OLD} {NEW} {MAIN}\0"), "push_refused"),
    "push options": (push_of(GOOD, abilities="push-options"), "push_refused"),
    "cut short": (push_of(GOOD)[:-8], "bad_request"),
    "git's probe": (b"0000", None),
}


@pytest.mark.parametrize(("body", "reason"), PUSHES.values(), ids=PUSHES)
@pytest.mark.parametrize("form", ["plain", "gzip", "chunked"])
async def test_a_push_is_judged_as_the_server_would_read_it(body, reason, form):
    async with gateway(POLICY) as bench:
        if form == "chunked":
            peer = await bench.http1()
            await peer.send(
                f"POST {PATH} HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
            )
            await peer.send(b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
            response = await peer.response("POST")
        else:
            body = gzip.compress(body) if form == "gzip" else body
            response = await post(bench, PATH, body, {"Content-Encoding": "gzip"} if form == "gzip" else {})
        assert (response.reason, [each.body for each in bench.requests]) == (reason, [] if reason else [body])


@pytest.mark.parametrize(
    "path", ["/a.git/git-receive-p%61ck", "/a.git/GIT-RECEIVE-PACK", "/a?service=git-receive-pack"]
)
async def test_another_spelling_of_the_route_is_a_push_too(path):
    async with gateway(POLICY) as bench:
        assert (await post(bench, path, push_of(MAIN))).reason == "push_refused"


@pytest.mark.parametrize(
    ("key", "branch", "reason"), [("allow", "agent/*", "push_refused"), ("deny", "main", "denied_by_rule")]
)
@pytest.mark.parametrize(("written", "sent"), [("/a.git", "/a"), ("/a", "/a.git")])
async def test_a_rule_covers_a_repository_with_its_suffix_or_without(key, branch, reason, written, sent):
    async with gateway(
        {"mode": "public", key: [{"host": HOST, "paths": f"{written}/**", "push": branch}]}
    ) as bench:
        assert (await post(bench, f"{sent}/git-receive-pack", push_of(MAIN))).reason == reason


async def test_every_push_names_its_refs_with_no_rule_about_them():
    async with gateway() as bench:
        await post(bench, PATH, push_of(MAIN, f":{GOOD}"))
        assert (await bench.row())["refs"] == [f":{GOOD}", MAIN]


def mutation(text):
    return json.dumps({"query": text}).encode()


ON_GITHUB = [
    ("POST github.com/acme/app.git/git-receive-pack", push_of(GOOD), None),
    ("POST github.com/acme/app/git-receive-pack", push_of(MAIN), "push_refused"),
    ("POST github.com/acme/other.git/git-receive-pack", push_of(GOOD), "not_allowed"),
    ("POST api.github.com/repos/acme/app/pulls", b"{}", None),
    ("POST api.github.com/repos/acme/other/issues", b"{}", "not_allowed"),
    ("PATCH api.github.com/repos/acme/app/git/refs/heads/main", b"{}", "push_refused"),
    ("PUT api.github.com/repos/acme/app/contents/a", b"{}", "push_refused"),
    ("PUT api.github.com/repos/acme/app/pulls/1/merge", b"{}", "push_refused"),
    ("POST api.github.com/repos/acme/app/releases", b"{}", "push_refused"),
    (
        "POST api.github.com/graphql",
        b'{"Query":"{","query":"mutation { deleteRef { a } }","QUERY":"}"}',
        "bad_request",
    ),
    ("POST api.github.com/graphql", mutation("{ viewer { login } }"), None),
    ("POST api.github.com/graphql", mutation("mutation { createPullRequest(input: {}) { a } }"), None),
    (
        "POST api.github.com/graphql",
        mutation("mutation { addComment: updateRef(input: {}) { a } }"),
        "not_allowed",
    ),
    (
        "POST api.github.com/graphql",
        mutation("mutation { ...F } fragment F on M { deleteRef { a } }"),
        "not_allowed",
    ),
]


@pytest.mark.parametrize(("line", "body", "reason"), ON_GITHUB, ids=range(len(ON_GITHUB)))
async def test_github_is_confined_to_one_repository_and_its_branches(line, body, reason):
    method, _, url = line.partition(" ")
    host, slash, path = url.partition("/")
    async with gateway({"use": "github:acme/app:agent/**"}, environ={"GITHUB_TOKEN": KEY}) as bench:
        bench.upstream_tls = pki.server_context(names=(host,))
        bearer = {"Authorization": f"Bearer {bench.handle.placeholders['GITHUB_TOKEN']}"}
        response = await post(bench, slash + path, body, bearer, host, method=method)
        assert (response.reason, len(bench.requests)) == (reason, 0 if reason else 1)


async def test_a_push_rule_beside_the_whole_preset_closes_graphql_too():
    policy = {"use": "github", "allow": [{"host": "github.com", "push": "agent/*"}]}
    async with gateway(policy, environ={"GITHUB_TOKEN": KEY}) as bench:
        body = mutation("mutation { createCommitOnBranch(input: {}) { a } }")
        assert (await post(bench, "/graphql", body, host="api.github.com")).reason == "push_refused"
