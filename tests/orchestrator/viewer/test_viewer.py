from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.support.browser import chromium, viewer
from tests.support.logs import add, new_run

pytestmark = pytest.mark.xdist_group("million")
MARKUP = "<img src=x onerror=document.title='run'></td><script>document.title='run'</script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def test_the_page_needs_its_token_and_its_own_host_name():
    with viewer() as url:
        parts = urlsplit(url)

        def status(target, host=parts.netloc):
            (connection := HTTPConnection(parts.netloc)).request("GET", target, headers={"Host": host})
            return connection.getresponse().status

        assert (parts.hostname, status(f"/?{parts.query}")) == ("127.0.0.1", 200)
        assert {
            status("/"),
            status("/runs"),
            status("/view?token=%C3%A9"),
            status(f"/?{parts.query}", f"evil.test:{parts.port}"),
        } == {403}
        assert status(f"/view?run=/etc/passwd&{parts.query}") == 400


def test_a_live_run_is_shown_filtered_and_explained_as_text(browser):
    with new_run(command=[MARKUP]) as log, viewer() as url:
        add(log, "api.a.test", secrets=["K"], rule="p.yaml:3")
        stream = add(log, "api.a.test", record="begin", path="/stream")
        browser.call("/url", url=url)
        assert browser.wait_for("#rows td:nth-child(3)") == ["open", "200"]
        log.write({"type": "end", "id": stream, "status": 201, "ms": 1, "received": 5000})
        add(log, MARKUP, "foreign_credential", path=f"/{MARKUP}\u202e")
        add(
            log,
            "b.test",
            "not_allowed",
            method="POST",
            path="/v1/x?y=1",
            advice=[{"under": "allow", "rule": MARKUP}],
        )
        browser.wait_for("#rows td:nth-child(3)", lambda statuses: statuses == ["403", "403", "201", "200"])
        assert browser.texts("#rows .request")[1] == f"GET {MARKUP}/{MARKUP}\\u202e"
        assert browser.evaluate("[document.title, document.querySelectorAll('img, body script').length]") == [
            "keyless audit log",
            0,
        ]
        browser.act("#rows tr", "click")
        assert browser.texts("dd code") == [MARKUP]
        browser.act("[name=secret]", "value", text="K")
        browser.wait_for("#rows .request", lambda requests: requests == ["GET api.a.test/"])
        browser.act("#rows tr", "click")
        assert {"p.yaml:3", "allowed_by_rule"} <= {*browser.texts("dd")}
        background = "getComputedStyle(document.body).backgroundColor"
        light = browser.evaluate(background)
        browser.act("#theme", "click")
        assert browser.evaluate(background) != light
        fetched = browser.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert {urlsplit(each).netloc for each in fetched} == {urlsplit(url).netloc}


@pytest.mark.timeout(900)
def test_the_page_answers_while_a_million_records_are_read(browser, million):
    with viewer(million.path) as url:
        browser.call("/url", url=url)
        browser.wait_for("#rows tr")
        browser.act("[name=host]", "value", text="h70.test")
        browser.wait_for(
            "#rows .request", lambda requests: requests[-1:] == ["GET h70.test/70"] and len(requests) < 10
        )
        assert "reading" in browser.texts("#status")[0]
        browser.wait_for("#totals b", lambda totals: totals[0] == "1,000,001", seconds=800)
        assert (
            len(browser.texts("#rows tr")),
            browser.evaluate("document.querySelectorAll('*').length") < 2000,
        ) == (10, True)
