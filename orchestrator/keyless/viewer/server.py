"""Serves the page and its data on loopback, to whoever has the token."""

import json
import secrets
import sqlite3
import sys
import tempfile
import threading
import webbrowser
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from keyless.host import runs
from keyless.host.text import say
from keyless.spec.errors import UsageError
from keyless.spec.settings import Settings
from keyless.viewer.index import Index
from keyless_gateway import claim_port
from keyless_policies.errors import KeylessError

_RUNS_LISTED = 200
_RUNS_INDEXED = 3


class Viewer(ThreadingHTTPServer):
    def __init__(self, settings: Settings, chosen: Path | None, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self.token}"
        self._settings = settings
        self._chosen = chosen
        self._indexes: dict[Path, Index] = {}
        self._turn = threading.Lock()

    def logs(self) -> dict[str, Path]:
        """The only files that a request can name."""
        logs = runs.all_logs(self._settings)[::-1][:_RUNS_LISTED]
        return {log.stem: log for log in (*filter(None, [self._chosen]), *logs)}

    def view(self, query: dict[str, str]) -> object:
        if not (path := self.logs().get(query.get("run", ""))):
            raise UsageError("there is no such run")
        with self._turn:
            self._indexes[path] = index = self._indexes.pop(path, None) or Index(path)
            if len(self._indexes) > _RUNS_INDEXED:
                self._indexes.pop(next(iter(self._indexes))).close()
            return index.view(query)


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    timeout = 30

    def do_GET(self) -> None:
        viewer, target = self.server, urlsplit(self.path)
        query = dict(parse_qsl(target.query))
        # Another site can make its own name resolve to loopback.
        if self.headers["host"] not in (f"127.0.0.1:{viewer.server_port}", f"localhost:{viewer.server_port}"):
            return self._send(403, "text/plain", "This page is only for 127.0.0.1.\n")
        if not secrets.compare_digest(query.get("token", "").encode(), viewer.token.encode()):
            return self._send(
                403, "text/plain", "Open the address that `keyless ui` printed, with its token.\n"
            )
        try:
            if target.path == "/":
                self._send_page()
            elif target.path == "/runs":
                self._send(
                    200, "application/json", json.dumps(list(map(runs.describe, viewer.logs().values())))
                )
            elif target.path == "/view":
                self._send(200, "application/json", json.dumps(viewer.view(query)))
            else:
                self._send(404, "text/plain", "Not found.\n")
        except (KeylessError, sqlite3.Error, OverflowError) as error:
            self._send(400, "text/plain", str(error))

    def log_message(self, format: str, *args: object) -> None:
        """Requests hold the token."""

    def _send_page(self) -> None:
        page, style, script = (
            Path(__file__).with_name(f"page.{kind}").read_text() for kind in ("html", "css", "js")
        )
        nonce = secrets.token_urlsafe()
        parts = (
            f'<style nonce="{nonce}">{style}</style><script type="module" nonce="{nonce}">{script}</script>'
        )
        allowed = (
            f"; connect-src 'self'; img-src data:; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'"
        )
        self._send(200, "text/html", page.replace("<!-- style and script -->", parts), allowed)

    def _send(self, status: int, content_type: str, text: str, allowed: str = "") -> None:
        with suppress(OSError):
            self.send_response(status)
            for name, value in {
                "Content-Type": f"{content_type}; charset=utf-8",
                "Content-Security-Policy": f"default-src 'none'; base-uri 'none'; frame-ancestors 'none'{allowed}",
                "Cache-Control": "no-store",
                "Referrer-Policy": "no-referrer",
                "X-Content-Type-Options": "nosniff",
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode(errors="replace"))


def serve(settings: Settings, chosen: Path | None, port: int, *, browser: bool) -> None:
    try:
        viewer = Viewer(settings, chosen, port)
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {port}: {error.strerror}. Leave --port out to get a free one"
        ) from None
    # A browser's arguments can be read by other users, so it is given a private file that leads to the address.
    with (
        viewer,
        claim_port(viewer.server_port),
        tempfile.NamedTemporaryFile("w", suffix=".html") as door,
        suppress(KeyboardInterrupt),
    ):
        print(viewer.url, flush=True)
        say("press Ctrl-C to stop")
        if browser and sys.stdout.isatty():
            print(f'<meta http-equiv="refresh" content="0;url={viewer.url}">', file=door, flush=True)
            threading.Thread(target=webbrowser.open, args=(Path(door.name).as_uri(),), daemon=True).start()
        viewer.serve_forever()
