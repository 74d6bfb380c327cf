from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from keyless_policies.decide import Decision, Judge, Request
from keyless_policies.load import load_policy
from keyless_policies.presets import preset_names

KEYED, OPEN, REFUSED = "keyed", "open", "refused"
GITHUB = ("github", "github-read")
REPO = "api.github.com/repos/acme/site"
HUB = "huggingface.co"
GEMINI = "generativelanguage.googleapis.com"
COMMIT = "607a30d783dfa663caf39e06633721c8d4cfcd7e"

# Each row has presets, a verdict, a method, the start of a URL, and its endings.
ROUTES = [
    ("anthropic", KEYED, "POST", "api.anthropic.com/v1/", "messages?beta=true messages/count_tokens"),
    ("anthropic", KEYED, "GET", "api.anthropic.com/v1/", "models models/claude-x"),
    ("anthropic", REFUSED, "POST", "api.anthropic.com/v1/", "files messages/batches tunnels/t/reveal_token"),
    ("anthropic", REFUSED, "GET", "api.anthropic.com/v1/", "organizations/api_keys vaults/v/credentials"),
    ("openai", KEYED, "POST", "api.openai.com/v1/", "chat/completions embeddings responses"),
    ("openai", KEYED, "POST", "api.openai.com/v1/responses/", "compact input_tokens resp_1/cancel"),
    ("openai", KEYED, "GET", "api.openai.com/v1/", "responses responses/resp_1/input_items models/ft:gpt-x:a::1"),
    ("openai", REFUSED, "POST", "api.openai.com/v1/", "organization/admin_api_keys chatkit/sessions files"),
    ("openai", REFUSED, "POST", "api.openai.com/v1/realtime/", "client_secrets sessions transcription_sessions"),
    ("openai", REFUSED, "DELETE", "api.openai.com/v1/", "models/ft:gpt-x:a::1"),
    ("openrouter", KEYED, "POST", "openrouter.ai/api/v1/", "chat/completions responses messages embeddings"),
    ("openrouter", KEYED, "GET", "openrouter.ai/api/v1/", "models models/a/b:free/endpoints generation?id=1"),
    ("openrouter", REFUSED, "POST", "openrouter.ai/api/v1/", "keys auth/keys auth/keys/code oauth/token"),
    ("openrouter", REFUSED, "GET", "openrouter.ai/api/v1/", "keys byok vault/secrets generation/content"),
    ("gemini", KEYED, "POST", f"{GEMINI}/v1beta/models/x:", "streamGenerateContent?alt=sse countTokens predict"),
    ("gemini", KEYED, "POST", f"{GEMINI}/v1beta/", "interactions interactions/i/cancel"),
    ("gemini", KEYED, "POST", f"{GEMINI}/v1beta/openai/", "chat/completions embeddings images/generations"),
    ("gemini", KEYED, "GET", f"{GEMINI}/v1beta/", "models interactions/i openai/models openai/models/models%2Fx"),
    ("gemini", REFUSED, "POST", f"{GEMINI}/", "v1alpha/auth_tokens upload/v1beta/files v1beta/webhooks"),
    ("gemini", REFUSED, "POST", f"{GEMINI}/v1beta/interactions/", "i/auth_tokens i%2Fauth_tokens%3F/cancel"),
    # git and LFS
    (GITHUB, KEYED, "GET", "github.com/acme/site", ".git/info/refs?service=git-upload-pack /raw/main/a/hooks"),
    (GITHUB, KEYED, "GET", "github.com/acme/site/", "archive/refs/tags/v1.zip releases/latest/download/a.tgz"),
    (GITHUB, KEYED, "GET", "github.com/acme/site/", "releases/latest releases/download/cli%2Fv1/a.tgz"),
    (GITHUB, KEYED, "POST", "github.com/acme/site.git/", "git-upload-pack info/lfs/objects/batch"),
    (GITHUB, OPEN, "GET", "github-cloud.githubusercontent.com/", "alambic/media/1"),
    ("github", KEYED, "POST", "github.com/acme/site.git/", "git-receive-pack info/lfs/locks/verify"),
    ("github", OPEN, "POST", "lfs.github.com/", "acme/site/objects/0a/verify"),
    ("github-read", REFUSED, "POST", "github.com/acme/site.git/", "git-receive-pack info/lfs/locks"),
    ("github-read", REFUSED, "PUT", "github-cloud.s3.amazonaws.com/", "alambic/media/1"),
    # REST
    (GITHUB, KEYED, "GET", "api.github.com", "/ /user /user/repos /user/1/repos /orgs/acme/repos /search/issues"),
    (GITHUB, KEYED, "GET", "api.github.com/repositories/", "1 1/issues?page=2 1/pulls/2/files 1/contents/a/b"),
    (GITHUB, KEYED, "GET", f"{REPO}/", "issues/1/comments pulls/1/reviews labels/kind%2Fbug readme tarball"),
    (GITHUB, KEYED, "GET", f"{REPO}/", "releases/latest releases/tags/cli%2Fv1 releases/assets/1"),
    (GITHUB, KEYED, "GET", f"{REPO}/", "commits/fix%2Fa/check-runs compare/main...fix/a git/ref/heads/fix/a"),
    (GITHUB, KEYED, "GET", f"{REPO}/actions/", "runs runs/1/jobs runs/1/logs jobs/1/logs artifacts/1/zip"),
    (GITHUB, KEYED, "GET", f"{REPO}/contents/", "hooks keys/a actions/variables a%20b.txt"),
    (GITHUB, REFUSED, "GET", f"{REPO}/", "secret-scanning/alerts hooks hooks/1/config keys invitations"),
    (GITHUB, REFUSED, "GET", f"{REPO}/", "actions/variables actions/organization-variables actions/secrets"),
    (GITHUB, REFUSED, "GET", f"{REPO}/", "environments/prod/variables actions/runners/downloads codespaces"),
    (GITHUB, REFUSED, "GET", f"{REPO}/", "contents/../hooks contents/..%2Fhooks"),
    (GITHUB, REFUSED, "GET", "api.github.com/repositories/1/", "hooks secret-scanning/alerts actions/variables"),
    (GITHUB, REFUSED, "GET", "api.github.com/", "repos/acme/contents/hooks repos/contents/site/hooks user/keys"),
    (GITHUB, REFUSED, "POST", f"{REPO}/", "keys hooks pulls/1/codespaces actions/runners/registration-token"),
    (GITHUB, REFUSED, "POST", "api.github.com/", "gists user/keys user/repos"),
    (GITHUB, REFUSED, "DELETE", "api.github.com/", "repos/acme/site repos/acme/site/branches/main/protection"),
    ("github", KEYED, "POST", f"{REPO}/", "pulls pulls/1/requested_reviewers issues/1/comments releases git/refs"),
    ("github", KEYED, "POST", "", "api.github.com/graphql uploads.github.com/repos/acme/site/releases/1/assets"),
    ("github", KEYED, "PUT", f"{REPO}/", "pulls/1/merge contents/a/b.txt"),
    ("github", KEYED, "DELETE", f"{REPO}/", "git/refs/heads/fix%2Fa issues/1/labels/kind%2Fbug releases/assets/1"),
    ("github-read", REFUSED, "POST", "api.github.com/", "graphql repos/acme/site/issues"),
    # Hugging Face
    ("huggingface", KEYED, "HEAD", f"{HUB}/", "a/b/resolve/main/config.json gpt2/resolve/main/config.json"),
    ("huggingface", KEYED, "GET", f"{HUB}/a/b/resolve/", "main/jwt main/xet-write-token/a refs%2Fpr%2F1/a/b"),
    ("huggingface", KEYED, "GET", f"{HUB}/", "gpt2/resolve/main/jwt a/resolve/resolve/main/jwt"),
    ("huggingface", KEYED, "GET", f"{HUB}/datasets/", "a/b/resolve/main/a/b.parquet squad/resolve/main/jwt"),
    ("huggingface", KEYED, "GET", f"{HUB}/api/resolve-cache/models/", f"a/b/{COMMIT}/a%2Fjwt gpt2/{COMMIT}/jwt"),
    ("huggingface", KEYED, "GET", f"{HUB}/api/", "whoami-v2 models?search=a models/gpt2 datasets/a/b"),
    ("huggingface", KEYED, "GET", f"{HUB}/api/models/a/b/", "revision/refs%2Fpr%2F1 tree/main/jwt refs"),
    ("huggingface", KEYED, "GET", f"{HUB}/api/models/", "a/tree/tree/main gpt2/tree/main/jwt a/b/commits/main"),
    ("huggingface", KEYED, "GET", f"{HUB}/api/", "models/gpt2/xet-read-token/main datasets/a/b/xet-read-token/v1"),
    ("huggingface", KEYED, "POST", f"{HUB}/api/models/a/b/paths-info/", "main dev refs%2Fpr%2F1"),
    ("huggingface", KEYED, "POST", f"{HUB}/api/datasets/squad/paths-info/", f"main {COMMIT} refs%2Fpr%2F1"),
    ("huggingface", KEYED, "POST", "router.huggingface.co/", "v1/chat/completions"),
    ("huggingface", OPEN, "GET", "", "transfer.xethub.hf.co/xorbs/default/0a us.aws.cdn.hf.co/a"),
    ("huggingface", REFUSED, "GET", f"{HUB}/api/models/", "a/b/jwt gpt2/jwt gpt2/JWT gpt2/%6Awt a/b%2Fjwt"),
    ("huggingface", REFUSED, "GET", f"{HUB}/api/models/", "a/tree/jwt a/tree/jwt/ a/resolve/jwt resolve/b/jwt"),
    ("huggingface", REFUSED, "GET", f"{HUB}/api/", "datasets/a/revision/jwt spaces/a/b/jwt spaces/resolve/b/jwt"),
    ("huggingface", REFUSED, "GET", f"{HUB}/api/models/", "a/b/xet-write-token/main a/tree/xet-write-token/main"),
    ("huggingface", REFUSED, "GET", f"{HUB}/", "api/models/a/tree/user-access-request/pending a/resolve/settings"),
    ("huggingface", REFUSED, "HEAD", f"{HUB}/api/models/", "a/b/xet-read-token/main a/tree/xet-read-token/main"),
    ("huggingface", REFUSED, "POST", f"{HUB}/api/models/a/b/", "commit/main branch/paths-info/a"),
    ("huggingface", REFUSED, "POST", f"{HUB}/api/models/a/paths-info/", "commit/main commit%2Fmain discussions"),
    ("huggingface", REFUSED, "POST", "cas-server.xethub.hf.co/", "v1/shards v1/xorbs/default/0a"),
]  # fmt: skip

# What may come before a `**`: routes whose tail is a file's path, a ref or a label.
TAILS = (
    "archive raw tag download branches commits compare matching-refs ref refs trees tags labels statuses "
    "contents readme tarball zipball resolve revision tree safetensors-metadata parquet "
    "paths-info xet-read-token"
)


@cache
def judge(preset: str) -> Judge:
    return Judge(load_policy({"use": preset}))


def decide(preset: str, method: str, url: str, **facts: set[str]) -> Decision:
    request = Request.from_url(method, url)
    return judge(preset).decide(replace(request, facts=tuple((k, frozenset(v)) for k, v in facts.items())))


@pytest.mark.parametrize(
    ("preset", "method", "url", "expected"),
    [
        (preset, method, start + ending, expected)
        for presets, expected, method, start, endings in ROUTES
        for preset in ([presets] if isinstance(presets, str) else presets)
        for ending in endings.split()
    ],
)
def test_what_a_preset_does(preset, method, url, expected):
    decision = decide(preset, method, url)
    assert (REFUSED if not decision.allowed else KEYED if decision.secrets else OPEN) == expected


@pytest.mark.parametrize("name", preset_names())
def test_a_key_is_bound_only_to_named_routes(name):
    for secret in judge(name).policy.secrets.values():
        for rule in secret.to:
            assert rule.methods
            if not rule.paths:
                assert rule.methods <= {"GET", "HEAD"}
                assert any(map(rule.host.matches_host, ["raw.githubusercontent.com", "codeload.github.com"]))
            for path in rule.paths or ():
                start, wide, rest = path.text.partition("/**")
                names = [segment for segment in start.split("/") if segment not in ("*", "")]
                assert not rest
                assert not wide or names[-1] in TAILS.split() or "resolve-cache" in names, path.text


def test_github_reads_what_github_read_does():
    def reading(preset):
        rules = judge(preset).policy.allow
        return [(rule.host, rule.paths, rule.withhold) for rule in rules if "HEAD" in rule.methods]

    assert reading("github") == reading("github-read")


def test_a_repository_has_the_same_routes_by_name_and_by_number():
    for rule in judge("github-read").policy.allow:
        paths = [path.text for path in rule.paths or ()]
        by_name, by_number = (
            {path.removeprefix(start) for path in paths if path.startswith(start)}
            for start in ("/repos/*/*", "/repositories/*")
        )
        assert by_name == by_number


@pytest.mark.parametrize(
    ("preset", "operation", "allowed"),
    [("github-read", "download", True), ("github-read", "upload", False), ("github", "upload", True)],
)
def test_only_github_uploads_to_lfs(preset, operation, allowed):
    url = "github.com/acme/site.git/info/lfs/objects/batch"
    assert decide(preset, "POST", url, lfs={operation}).allowed == allowed


@pytest.mark.parametrize(
    ("name", "allowed"), [("pullRequests", True), ("tempCloneToken", False), ("recoveryCodes", False)]
)
def test_graphql_cannot_ask_for_a_credential(name, allowed):
    assert decide("github", "POST", "api.github.com/graphql", graphql={"query", name}).allowed == allowed


@pytest.mark.parametrize("preset", GITHUB)
def test_clone_tokens_are_withheld_and_files_are_left_alone(preset):
    for url in (REPO, f"{REPO}/pulls/1", f"{REPO}/commits/main/status", "api.github.com/repositories/1"):
        assert decide(preset, "GET", url).withheld == {"temp_clone_token"}
    for ending in ("contents/a.json", "readme", "git/blobs/0a", "releases/assets/1"):
        assert not decide(preset, "GET", f"{REPO}/{ending}").withheld


def test_a_write_does_not_return_a_clone_token():
    assert decide("github", "POST", f"{REPO}/pulls").withheld == {"temp_clone_token"}


def test_the_read_only_example_shows_no_credential():
    example = Judge(load_policy(Path(__file__).parents[2] / "policies/examples/github-read-only.yaml"))
    assert example.decide(Request.from_url("GET", REPO)).withheld == {"temp_clone_token"}
    assert not example.decide(Request.from_url("GET", f"{REPO}/hooks")).allowed


def test_a_xet_token_is_captured_and_only_looks_up_files():
    issuers = judge("huggingface").policy.secrets["HF_TOKEN.tokens"].source.issuers

    def issues(path):
        return any(pattern.matches(path) for rule in issuers for pattern in rule.paths)

    assert issues("/api/models/a/b/xet-read-token/main")
    assert issues("/api/datasets/squad/xet-read-token/refs/pr/1")
    assert not issues("/a/b/resolve/main/xet-read-token/a.json")
    for host in ("cas-server.xethub.hf.co", "cas-server.xethub-eu.hf.co"):
        assert decide("huggingface", "GET", f"{host}/v2/reconstructions/0a").secrets == {"HF_TOKEN.tokens"}
        assert not decide("huggingface", "GET", f"{host}/v1/chunks/default/0a").secrets
