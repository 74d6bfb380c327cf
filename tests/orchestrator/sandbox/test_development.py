"""A developer's day, with the real programs."""

import pytest

from keyless import Sandbox, UsageError
from tests.support.browser import chromium
from tests.support.cli import keyless
from tests.support.pki import HOST, KEY

POSTGRES = """#!/bin/sh -e
chown postgres /data && PATH=$(echo /usr/lib/postgresql/*/bin):$PATH && echo "$PASSWORD" >/tmp/password
as_postgres() { setpriv --reuid postgres --regid postgres --clear-groups "$@"; }
as_postgres initdb -E UTF8 -D /data --auth scram-sha-256 --pwfile /tmp/password
as_postgres postgres --single -D /data postgres </init/tables.sql
as_postgres postgres -D /data
"""
COMPOSE = """
services:
  app: {build: ., volumes: [".:/app"]}
  db:
    build: {context: db, args: [TOOLS]}
    environment: {PASSWORD: "${DB_PASSWORD}"}
    ports: ["5432:5432"]
    volumes: ["data:/data", "./sql:/init:ro"]
    healthcheck: {test: pg_isready -h localhost, interval: 10s}
"""
APP_TEST = """
import psycopg
def test_a_row_is_read_back():
    url = dict(line.strip().split("=", 1) for line in open(".env"))["DATABASE_URL"]
    with psycopg.connect(url) as db:
        assert db.execute("insert into notes values ('kept') returning text").fetchone() == ("kept",)
"""


def test_vite_opens_in_the_hosts_browser_and_reloads_hot(development_image, tmp_path):
    module = "document.body.textContent = '{}'; import.meta.hot.accept();"
    with Sandbox(image=development_image) as box, chromium(tmp_path) as browser:
        box.write_file("index.html", '<body><script type="module" src="/main.js"></script>')
        box.write_file("main.js", module.format("before"))
        box.exec("vite >log 2>&1 </dev/null & until curl -s localhost:5173; do sleep 0.2; done", timeout=60)
        browser.call("/url", url=f"http://127.0.0.1:{box.publish(5173, 0)}/")
        browser.wait_for("body", ["before"].__eq__)
        browser.evaluate("window.mark = 'same page'")
        box.write_file("main.js", module.format("after"))
        browser.wait_for("body", ["after"].__eq__)
        assert browser.evaluate("window.mark") == "same page"


def test_an_apps_tests_pass_against_postgres_from_its_compose_file(development_image, context):
    password = "Zq8Xw3Vt6Rs9"
    for name, text in {
        ".env": f"DB_PASSWORD={password}\nDATABASE_URL=postgresql://postgres:{password}@db/postgres\n",
        "compose.yaml": COMPOSE,
        "db/Dockerfile": 'ARG TOOLS\nFROM $TOOLS\nCOPY --chmod=755 start /\nENTRYPOINT ["/start"]',
        "db/start": POSTGRES,
        "sql/tables.sql": "create table notes (text text)",
        "test_app.py": APP_TEST,
    }.items():
        (context / name).parent.mkdir(exist_ok=True)
        (context / name).write_text(text)
    flags = [
        "run",
        "--image",
        development_image,
        "--copy",
        context,
        "--compose",
        context,
        "-e",
        f"TOOLS={development_image}",
    ]
    assert "app: `volumes`: the host mount . is refused" in keyless(*flags, "true", code=125).stderr
    done = keyless(*flags, "--service", "db", "--", "sh", "-c", "cat .env; pytest -q")
    assert ("1 passed" in done.stdout, password in done.stdout) == (True, False)


def test_two_services_on_one_port_are_refused(development_image):
    services = {name: {"image": development_image, "expose": 5432} for name in ("one", "two")}
    with pytest.raises(UsageError, match="one and two are both on port 5432"):
        Sandbox(services=services).start()


@pytest.mark.parametrize("browser", ["chromium --headless", "env -i HOME=$HOME chromium-headless-shell"])
def test_a_browser_inside_trusts_the_gateway(browser, shell, development_image):
    script = f"{browser} --no-sandbox --disable-gpu --dump-dom https://open.example.test/open"
    assert ">open\n<" in shell(script, "--image", development_image).stdout


def test_libraries_with_their_own_roots_trust_the_gateway_with_no_variables(shell, development_image):
    program = """
import certifi, httplib2, subprocess
url = "https://open.example.test/open"
print(httplib2.Http().request(url)[1].decode(), end="", flush=True)
subprocess.run(["curl", "-sS", "--capath", "/tmp", "--cacert", certifi.where(), url], check=True)
"""
    packages = "/usr/local/lib/python3*/dist-packages/[hp]* /usr/lib/*/*/pip/_vendor/certifi"
    fresh = f"python3 -m venv --without-pip v; cp -r {packages} v/lib/*/site-packages"
    done = shell(f"{fresh}; env -i PATH=/usr/bin v/bin/python -c '{program}'", "--image", development_image)
    assert done.stdout == "open\n" * 2


def test_a_server_that_the_mcp_sdk_starts_reaches_its_host(shell, development_image, api):
    program = f"""
import anyio, os, sys
from mcp import StdioServerParameters
from mcp.client.stdio import stdio_client
script = "fetch(`https://{HOST}/`, {{headers: {{authorization: process.env.TOKEN}}}}).then((r) => console.error(r.status))"
async def main():
    server = StdioServerParameters(command="node", args=["-e", script], env={{"TOKEN": os.environ["TOKEN"]}})
    async with stdio_client(server) as (read, _):
        async for _ in read: pass
anyio.run(main)
"""
    assert "200\n" in shell(f"python3 -c '{program}'", "--image", development_image).stderr
    assert (api.credentials()) == [KEY]
