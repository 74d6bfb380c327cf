"""Headless Chromium, by WebDriver."""

import base64
import json
import subprocess
from contextlib import contextmanager
from urllib.request import Request, urlopen

from tests.support.cli import KEYLESS
from tests.support.servers import free_port, server, shared_folder
from tests.support.waiting import eventually

_FLAGS = [
    *(
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
    ),
    *("--window-size=1280,900", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


class Browser:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/session"
        self._url += (
            "/"
            + self.call("", capabilities={"alwaysMatch": {"goog:chromeOptions": {"args": _FLAGS}}})[
                "sessionId"
            ]
        )

    def call(self, path, method="POST", **body):
        request = Request(
            self._url + path, json.dumps(body).encode() if method == "POST" else None, method=method
        )
        with urlopen(request) as response:
            return json.load(response)["value"]

    def evaluate(self, expression):
        return self.call("/execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)"
        )

    def act(self, selector, action, **body):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/{action}", **body)

    def wait_for(self, selector, condition=bool, seconds=60):
        eventually(lambda: condition(self.texts(selector)), seconds)
        return self.texts(selector)

    def set_width(self, width, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size)

    def screenshot(self):
        return base64.b64decode(self.call("/screenshot", "GET"))


@contextmanager
def chromium(parent):
    port = free_port()
    with server(
        ["chromedriver", f"--port={port}"],
        port,
        shared_folder(parent, "browser"),
        environment={"HOME": "/tmp"},
    ):
        yield Browser(port)


@contextmanager
def viewer(*args):
    """Yields the address that `keyless ui` prints."""
    with subprocess.Popen([KEYLESS, "ui", *args], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()
