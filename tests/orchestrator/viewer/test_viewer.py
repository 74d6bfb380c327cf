import json
import shutil
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.support.browser import chromium, viewer
from tests.support.cli import json_lines, keyless, last_rows
from tests.support.logs import TAMPERINGS, add, add_many, new_run, tamper
from tests.support.pki import HOST

pytestmark = pytest.mark.xdist_group("million")
MARKUP = "<img src=x onerror=document.title='run'></td><script>document.title='run'</script>"
ENTER, DOWN = "\ue007", "\ue015"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def requests_become(browser, *requests):
    assert browser.wait_for("#rows .request", list(requests).__eq__, seconds=20) == list(requests)


def test_the_page_needs_its_token_its_own_host_name_and_its_own_origin():
    with viewer() as url:
        parts = urlsplit(url)
        bearer = {"Authorization": f"Bearer {parts.query.removeprefix('token=')}"}

        def status(target, body=None, **headers):
            connection = HTTPConnection(parts.netloc)
            connection.request("POST" if body else "GET", target, body, {"Host": parts.netloc, **headers})
            return connection.getresponse().status

        assert (parts.hostname, status(f"/?{parts.query}"), status("/overview", "{}", **bearer)) == (
            "127.0.0.1",
            200,
            200,
        )
        assert {
            status("/"),
            status("/?token=%C3%A9"),
            status(f"/?{parts.query}", Host=f"evil.test:{parts.port}"),
            status(f"/overview?{parts.query}", "{}"),
            status("/overview", "{}", **bearer, Origin="http://127.0.0.1:1"),
        } == {403}
        assert {status("/view", body, **bearer) for body in ('{"run": "/etc/passwd"}', "[", '{"a": 1}')} == {
            400
        }


def test_a_live_run_is_shown_filtered_and_explained_as_text(browser):
    with new_run(command=[MARKUP]) as log, viewer() as url:
        add(log, "api.a.test", secrets=["TOKEN"], rule="p.yaml:3", status=502)
        stream = add(log, "open.test", record="begin", path="/stream")
        browser.call("/url", url=url)
        assert browser.wait_for("#rows .status") == ["open", "502"]
        assert sorted(browser.texts("#hosts button")) == ["api.a.test", "open.test"]
        log.write({"type": "end", "id": stream, "status": 201, "ms": 1, "received": 5000})
        add(log, MARKUP, "foreign_credential", path=f"/{MARKUP}\u202e", program=MARKUP)
        add(
            log,
            "b.test",
            "not_allowed",
            method="POST",
            path="/v1/x?y=1",
            advice=[{"under": "allow", "rule": MARKUP}],
        )
        browser.wait_for("#rows .status", ["403", "403", "201", "502"].__eq__)
        assert browser.texts("#rows .request")[1] == f"GET {MARKUP}/{MARKUP}\\u202e"
        browser.act("#rows button", "click")
        assert browser.texts("dd code") == [MARKUP]
        assert browser.evaluate("[document.title, document.querySelectorAll('img, body script').length]") == [
            "keyless audit log",
            0,
        ]
        for name, text in [
            ("host", "API.a.test"),
            ("host", "*.a.test"),
            ("secret", "token"),
            ("search", "502"),
        ]:
            browser.act("[type=reset]", "click")
            browser.wait_for("#rows .request", lambda requests: len(requests) == 4)
            browser.act(f"input[name={name}]", "value", text=text)
            requests_become(browser, "GET api.a.test/")
            assert [row["host"] for row in json_lines("log", "--json", f"--{name}", text)] == ["api.a.test"]
        assert browser.evaluate(
            "[...document.querySelectorAll('#timeline i.deny')].every((bar) => !bar.offsetHeight)"
        )
        fetched = browser.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert {urlsplit(each).netloc for each in fetched} == {urlsplit(url).netloc}


def test_the_view_outlasts_a_reload_and_holds_still_by_keyboard(browser):
    with new_run(command=["old"]) as old:
        add(old, "old.test")
    with new_run(command=5) as log, viewer() as url:
        add(log, "one.test")
        add(log, "two.test")
        browser.call("/url", url=url)
        requests_become(browser, "GET two.test/", "GET one.test/")
        browser.act("#rows button", "value", text=DOWN)
        browser.act(":focus", "value", text=ENTER)
        add(log, "three.test")
        browser.wait_for("#totals b", lambda totals: totals[0] == "3")
        assert (browser.texts("#rows .request"), browser.texts("dd")[0]) == (
            ["GET two.test/", "GET one.test/"],
            "GET one.test/",
        )
        browser.act("#theme", "click")
        browser.act("#runs button:last-child", "click")
        browser.call("/refresh")
        requests_become(browser, "GET old.test/")
        assert browser.evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"
        browser.call("/back")
        requests_become(browser, "GET two.test/", "GET one.test/")
        browser.act("#newest", "click")
        browser.act("#pause", "click")
        requests_become(browser, "GET three.test/", "GET two.test/", "GET one.test/")
        add(log, "four.test")
        browser.call("/execute/async", script="setTimeout(arguments[0], 1500)", args=[])
        assert browser.texts("#totals b")[0] == "3"


def test_each_kind_of_tampering_is_flagged_while_the_page_is_open(browser):
    with new_run() as log:
        add_many(log, 5, hosts=5)
    whole = log.path.read_bytes()
    with viewer() as url:
        browser.call("/url", url=url)
        for kind, (_, state) in TAMPERINGS.items():
            log.path.write_bytes(whole)
            browser.wait_for("#verdict.sealed")
            tamper(log.path, kind)
            browser.wait_for(f"#verdict.{state}")
            assert "GET h4.test/4" in browser.texts("#rows .request")
            browser.wait_for("#runs small.deny")


def test_a_log_is_shown_only_under_its_own_title(browser, tmp_path):
    with new_run() as first, new_run() as second:
        add(first, "first.test")
        add(second, "second.test")
    with viewer(shutil.copy(first.path, tmp_path / second.path.name)) as url:
        browser.call("/url", url=url)
        requests_become(browser, "GET first.test/")
        browser.act("#runs button:nth-child(2)", "click")
        requests_become(browser, "GET second.test/")
        shutil.copy(first.path, second.path)
        browser.wait_for("#problem", lambda texts: "is gone" in texts[0])
        assert browser.evaluate("document.querySelector('#run').hidden")
        assert "now holds" in keyless("log", code=2).stderr


@pytest.mark.parametrize("width", [390, 800, 1400])
def test_a_request_and_its_secrets_can_be_read_at_any_width(browser, width):
    with new_run() as log, viewer() as url:
        add(log, secrets=["ANTHROPIC_API_KEY"], path="/long" * 60, model="m" * 80, program="curl")
        browser.set_width(width)
        browser.call("/url", url=url)
        browser.wait_for("#rows .request")
        sizes = browser.evaluate(
            "['#rows .request', '#rows .secrets'].map((each) => document.querySelector(each).offsetWidth)"
        )
        assert (
            sizes[0] > 300,
            sizes[1] > 100,
            browser.evaluate("document.documentElement.scrollWidth") <= width,
        ) == (True,) * 3


def test_the_page_answers_and_allows_and_a_sandboxs_own_page_can_do_neither(browser, api, background):
    rules = {
        "secrets": {"TOKEN": {"to": [{"host": HOST, "paths": "/repos/**"}]}},
        "ask": ["open.example.test"],
    }
    api.policy(rules)
    fetch = "curl -s -o /dev/null -w '%{http_code}\\n'"
    user = f'{fetch} -H "authorization: Bearer $TOKEN" https://{HOST}/user'
    script = "python3 -m http.server 8000 >/dev/null 2>&1 & echo ready; "
    script += f"{fetch} https://open.example.test/open; {user}; read go; {user}"
    owner = background(script, "--publish", "0:8000")
    (run,) = json_lines("ps", "--json")
    with viewer() as url:
        browser.call("/url", url=url)
        browser.wait_for("#asks code", ["GET /open"].__eq__)
        (ask,) = json_lines("asks", "--json")
        port = keyless("port", run["name"], "0:8000").stdout.strip().rpartition(":")[2].strip("/")
        browser.call("/url", url=f"http://127.0.0.1:{port}/")
        attempts = """
            const [url, body, done] = arguments, [origin, token] = url.split("/?token=");
            const frame = Object.assign(document.createElement("iframe"), {src: url});
            const framed = new Promise((resolve) => (frame.onload = () => resolve(frame.contentWindow.length)));
            document.body.append(frame);
            Promise.allSettled([
                fetch(url),
                fetch(`${origin}/answer`, {method: "POST", body, headers: {Authorization: `Bearer ${token}`}}),
                fetch(`${origin}/answer?token=${token}`, {method: "POST", body, mode: "no-cors", credentials: "include"}),
                framed,
            ]).then((all) => done([document.cookie, ...all.slice(0, 3).map((each) => each.status)]));
        """
        body = json.dumps({"ask": ask["id"], "allows": True, "always": False})
        assert browser.call("/execute/async", script=attempts, args=[url, body]) == ["", *["rejected"] * 3]
        browser.call("/frame", id=0)
        assert (browser.texts("#asks-box"), len(json_lines("asks", "--json"))) == ([], 1)
        browser.call("/url", url=url)
        browser.wait_for("#asks code")
        browser.call("/execute/async", script="setTimeout(arguments[0], 600)", args=[])
        browser.act("#asks .main", "click")
        assert [owner.stdout.readline() for _ in range(2)] == ["200\n", "403\n"]
        browser.act("input[name=search]", "value", text="/user")
        requests_become(browser, f"GET {HOST}/user")
        browser.act("#rows button", "click")
        browser.act("#allow", "click")
        browser.wait_for("#allowed")
        assert owner.communicate("\n")[0] == "200\n"
    assert [row["answered_by"].endswith("(page)") for row in last_rows() if "answered_by" in row] == [True]


@pytest.mark.timeout(900)
def test_the_page_answers_while_a_million_records_are_read(browser, million):
    with viewer(million.path, "--key", million.key) as url:
        browser.call("/url", url=url)
        browser.wait_for("#rows button")
        browser.act("input[name=host]", "value", text="h70.test")
        browser.wait_for(
            "#rows .request", lambda requests: requests[-1:] == ["GET h70.test/70"] and len(requests) < 10
        )
        assert "Not yet verified" in browser.texts("#verdict")[0]
        browser.wait_for("#verdict.sealed", seconds=800)
        assert (
            len(browser.texts("#rows button")),
            browser.evaluate("document.querySelectorAll('*').length") < 2000,
        ) == (10, True)
