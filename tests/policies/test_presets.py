import pytest

from keyless_policies.decide import Judge, Request
from keyless_policies.load import load_policy, preset_names

KEYED, OPEN, REFUSED = "keyed", "open", "refused"


@pytest.mark.parametrize("name", preset_names())
def test_no_preset_binds_a_key_to_a_whole_api(name):
    for secret in load_policy({"use": name}).secrets.values():
        assert all(rule.methods and (rule.paths or rule.methods <= {"GET", "HEAD"}) for rule in secret.to)


@pytest.mark.parametrize(
    ("preset", "request_line", "expected"),
    [
        ("anthropic", "POST api.anthropic.com/v1/messages?beta=true", KEYED),
        ("anthropic", "POST api.anthropic.com/v1/files", REFUSED),
        ("openai", "GET api.openai.com/v1/responses", KEYED),
        ("openai", "POST api.openai.com/v1/organization/admin_api_keys", REFUSED),
        (
            "gemini",
            "POST generativelanguage.googleapis.com/v1beta/models/gemini-x:streamGenerateContent",
            KEYED,
        ),
        ("gemini", "POST generativelanguage.googleapis.com/upload/v1beta/files", REFUSED),
        ("openrouter", "POST openrouter.ai/api/v1/chat/completions", KEYED),
        ("openrouter", "POST openrouter.ai/api/v1/keys", REFUSED),
        ("github", "POST github.com/acme/site.git/git-receive-pack", KEYED),
        ("github", "POST api.github.com/repos/acme/site/pulls", KEYED),
        ("github", "POST lfs.github.com/acme/site/objects/0a/verify", OPEN),
        ("github", "POST api.github.com/repos/acme/site/keys", REFUSED),
        ("github", "POST api.github.com/gists", REFUSED),
        ("github-read", "POST github.com/acme/site/git-upload-pack", KEYED),
        ("github-read", "POST github.com/acme/site/git-receive-pack", REFUSED),
        ("github-read", "POST api.github.com/graphql", REFUSED),
        ("huggingface", "HEAD huggingface.co/acme/model/resolve/main/config.json", KEYED),
        ("huggingface", "GET cas-server.xethub.hf.co/v1/reconstructions/0a", OPEN),
        ("huggingface", "GET huggingface.co/api/models/acme/model/xet-write-token/main", REFUSED),
        ("huggingface", "POST huggingface.co/api/models/acme/model/commit/main", REFUSED),
    ],
)
def test_what_a_preset_does(preset, request_line, expected):
    decision = Judge(load_policy({"use": preset})).decide(Request.from_url(*request_line.split()))
    assert (KEYED if decision.secrets else OPEN if decision.allowed else REFUSED) == expected
