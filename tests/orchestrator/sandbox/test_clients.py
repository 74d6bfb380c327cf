"""Real clients, given no configuration. The server sees the real key, and the sandbox never does."""

import json
import subprocess

import pytest

from tests.support.cli import keyless, last_rows
from tests.support.pki import HOST, KEY

URL = f"https://{HOST}/echo"
BEARER = "{'Authorization': 'Bearer ' + os.environ['TOKEN']}"
JAVA = f"""
import java.net.*; import java.net.http.*;
class Get {{ public static void main(String[] args) throws Exception {{
    var request = HttpRequest.newBuilder(URI.create("{URL}"))
        .header("Authorization", "Bearer " + System.getenv("TOKEN")).build();
    System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
}} }}"""


def python(code):
    return f'python3 -c "import os; {code}"'


IN_THE_DEFAULT_IMAGE = {
    "curl-http1": (f'curl -fsS --http1.1 -H "Authorization: Bearer $TOKEN" {URL}', "1.1"),
    "curl-http2": (f'curl -fsS -H "Authorization: Bearer $TOKEN" {URL}', "2"),
    "curl-without-variables": (f'env -i curl -fsS -H "Authorization: Bearer $TOKEN" {URL}', "2"),
    "urllib": (
        python(
            f"from urllib.request import *; print(urlopen(Request('{URL}', None, {BEARER})).read().decode())"
        ),
        "1.1",
    ),
    "node-fetch": (
        f"node -e \"fetch('{URL}', {{headers: {{authorization: 'Bearer ' + process.env.TOKEN}}}})"
        '.then(r => r.text()).then(console.log)"',
        None,
    ),
}
IN_THE_DEFAULT_IMAGE["node-without-variables"] = (
    f"env -i PATH=/usr/local/bin:/usr/bin TOKEN=$TOKEN {IN_THE_DEFAULT_IMAGE['node-fetch'][0]}",
    None,
)
IN_THE_TOOLBOX = {
    "requests": (python(f"import requests; print(requests.get('{URL}', headers={BEARER}).text)"), "1.1"),
    "httpx": (python(f"import httpx; print(httpx.get('{URL}', headers={BEARER}).text)"), "1.1"),
    "java": (f"cat >Get.java <<'END'{JAVA}\nEND\njava Get.java", "2"),
    "java-without-variables": (f"cat >Get.java <<'END'{JAVA}\nEND\nenv -i TOKEN=$TOKEN java Get.java", "2"),
}


@pytest.mark.parametrize("client", [*IN_THE_DEFAULT_IMAGE, *IN_THE_TOOLBOX])
def test_a_client_uses_the_key_and_reads_back_its_placeholder(client, api, shell, toolbox_image):
    script, version = {**IN_THE_DEFAULT_IMAGE, **IN_THE_TOOLBOX}[client]
    done = shell(f"echo $TOKEN\n{script}", *(["--image", toolbox_image] if client in IN_THE_TOOLBOX else []))
    placeholder, echo = done.stdout.split("\n", 1)
    assert json.loads(echo)["authorization"] == f"Bearer {placeholder}"
    assert api.credentials() == [f"Bearer {KEY}"]
    assert version in (None, api.seen[0]["version"])
    assert (placeholder[:4], len(placeholder), KEY in done.stdout + done.stderr) == ("ghp_", len(KEY), False)


def test_git_clones_and_pushes_a_private_repository(api, shell):
    repository = api.add_repository("acme/private")
    done = shell(f"""
        git clone -q https://{HOST}/acme/private && cd private && cat README
        head -c 3000000 /dev/urandom >large && git add large && git commit -qm pushed && git push -q
        git clone -q https://someone:$TOKEN@{HOST}/acme/private again && ls again
    """)
    assert done.stdout == "private\nREADME\nlarge\n"
    assert subprocess.check_output(["git", "-C", repository, "log", "-1", "--format=%s"]) == b"pushed\n"
    assert set(api.credentials()) == {f"x-access-token:{KEY}", f"someone:{KEY}"}
    assert f"TOKEN went to {HOST}" in done.stderr


def test_gits_ssh_urls_go_by_https_with_the_token_even_with_no_variables(api, shell):
    api.add_repository("acme/private")
    done = shell(f"env -i git ls-remote git@{HOST}:acme/private; git ls-remote ssh://git@{HOST}/acme/private")
    assert (done.stdout.count("refs/heads/main"), set(api.credentials())) == (2, {f"x-access-token:{KEY}"})


def test_a_variable_can_hold_a_placeholder_and_a_rule_for_localhost_is_explained(shell):
    done = shell(
        '[ "$URL" = "https://me:$TOKEN@a/\\${NO}" ]',
        "-e",
        "URL=https://me:${TOKEN}@a/${NO}",
        "--allow",
        "localhost:28080",
    )
    assert "pass --host-port 28080" in done.stderr


def test_git_offers_the_secret_whose_paths_cover_the_repository(api):
    api.add_repository("acme/private")
    secrets = {
        "OTHER": {"to": {"host": HOST, "paths": ["/other/**"]}},
        "TOKEN": {
            "to": {"host": "*.example.test", "paths": ["/acme/*/info/refs", "/acme/*/git-upload-pack"]}
        },
    }
    policy, env = api.policy({"secrets": secrets}), {"TOKEN": KEY, "OTHER": "another-made-up-key"}
    keyless("run", "-p", policy, "--", "git", "clone", f"https://{HOST}/acme/private", env=env)
    assert set(api.credentials()) == {f"x-access-token:{KEY}"}


@pytest.mark.parametrize("install", ["pip install -q", "uv venv -q; . .venv/bin/activate; uv pip install -q"])
def test_a_package_installs_from_a_private_index(install, api, shell, toolbox_image):
    image = ["--image", toolbox_image] if "uv" in install else []
    done = shell(f"{install} --index-url https://user:$TOKEN@{HOST}/simple tiny; python3 -m tiny", *image)
    assert (done.stdout, set(api.credentials())) == ("tiny works\n", {f"user:{KEY}"})


def test_npm_and_pnpm_reach_a_registry_and_node_is_recent(api, shell):
    registry = "--registry https://open.example.test/"
    done = shell(f"node -p process.versions.node; ! npm view a {registry}; ! pnpm add b {registry}")
    assert int(done.stdout.split(".")[0]) >= 22
    assert {"/a", "/b"} <= {request["path"] for request in api.seen}


def test_a_websocket_client_reads_only_its_placeholder(api, shell, toolbox_image):
    connect = f"connect('wss://{HOST}/ws', additional_headers={BEARER})"
    script = python(
        f"from websockets.sync.client import connect; s = {connect}.__enter__(); print(s.recv()); s.close()"
    )
    placeholder, message = shell(f"echo $TOKEN; {script}", "--image", toolbox_image).stdout.splitlines()
    assert (message, api.credentials()) == (f"Bearer {placeholder}", [f"Bearer {KEY}"])


def test_trust_survives_update_ca_certificates(shell):
    assert (
        shell("update-ca-certificates >&2; env -i curl -fsS https://open.example.test/open", "--root").stdout
        == "open\n"
    )


def test_a_run_ends_by_saying_what_happened(shell):
    done = shell(f"""
        curl -s http://open.example.test/open; curl -s https://other.example.test:8443/ >&2
        curl -so /dev/null -H "Authorization: $TOKEN" -H "X-Team: $TOKEN" https://{HOST}/echo
        ! curl -s --cacert /usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt --capath /tmp https://{HOST}/
    """)
    assert done.stdout == "open\n"
    for words in (
        "open.example.test (1)",
        "--allow other.example.test:8443",
        "TOKEN went to",
        "headers: [x-team]",
    ):
        assert any(words in line for line in done.stderr.splitlines() if line.startswith("keyless: "))
    assert [row["reason"] for row in last_rows()] == [
        "allowed_by_rule",
        "not_allowed",
        "allowed_by_secret",
        "client_tls",
    ]


def test_the_demo_runs():
    shown = keyless("demo").stdout
    assert all(words in shown for words in ("received the real key: yes", "secret_misdirected", "1 scrubbed"))
