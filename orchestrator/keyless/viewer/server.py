"""Serves the page and its data on loopback, to whoever has the token."""

import json
import secrets
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from keyless.host.text import say
from keyless.spec.errors import UsageError
from keyless.spec.settings import Settings
from keyless.viewer.calls import Calls
from keyless_gateway import claim_port
from keyless_policies.errors import KeylessError

_NOTHING_ALLOWED = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_REQUEST_BYTES = 256 * 1024


class Viewer(ThreadingHTTPServer):
    def __init__(self, calls: Calls, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self.token}" + f"#run={calls.first}" * bool(
            calls.first
        )
        self.calls: dict[str, Callable[..., object]] = {
            f"/{call.__name__}": call for call in (calls.overview, calls.view, calls.answer, calls.allow)
        }


class _Handler(BaseHTTPRequestHandler):
    """A sandbox's published pages share this host, and so would share any cookie. The token is in none."""

    server: Viewer
    timeout = 30

    def do_GET(self) -> None:
        target = urlsplit(self.path)
        if self._is_trusted(dict(parse_qsl(target.query)).get("token", "")):
            self._send_page() if target.path == "/" else self._send(404, "text/plain", "Not found.\n")

    def do_POST(self) -> None:
        """Every call. No other origin can send the header, as no preflight is answered."""
        if not self._is_trusted(self.headers.get("authorization", "").removeprefix("Bearer ")):
            return
        try:
            arguments = json.loads(
                self.rfile.read(min(max(int(self.headers["content-length"]), 0), _REQUEST_BYTES))
            )
            self._send(200, "application/json", json.dumps(self.server.calls[self.path](**arguments)))
        except (KeylessError, OSError) as error:
            self._send(400, "text/plain", str(error))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            self._send(
                400, "text/plain", "That request is not valid: open the address that `keyless ui` printed."
            )

    def _is_trusted(self, token: str) -> bool:
        host, port = self.headers["host"], self.server.server_port
        # Another site can make its own name resolve to loopback.
        if host not in (f"127.0.0.1:{port}", f"localhost:{port}") or self.headers["origin"] not in (
            None,
            f"http://{host}",
        ):
            self._send(
                403, "text/plain", "This page is only for 127.0.0.1, and takes no request from another.\n"
            )
        elif not secrets.compare_digest(token.encode(), self.server.token.encode()):
            self._send(403, "text/plain", "Open the address that `keyless ui` printed, with its token.\n")
        else:
            return True
        return False

    def log_message(self, format: str, *args: object) -> None:
        """Requests hold the token."""

    def _send_page(self) -> None:
        page, style, *scripts = (
            Path(__file__).with_name(name).read_text()
            for name in ("page.html", "page.css", "drawing.js", "page.js")
        )
        script = "".join(scripts)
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
                "Content-Security-Policy": _NOTHING_ALLOWED + allowed,
                "Cache-Control": "no-store",
                "Cross-Origin-Opener-Policy": "same-origin",
                "Cross-Origin-Resource-Policy": "same-origin",
                "Referrer-Policy": "same-origin",
                "X-Frame-Options": "DENY",
                "X-Content-Type-Options": "nosniff",
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode(errors="replace"))


def serve(settings: Settings, chosen: Path | None, key: Path | None, port: int, *, browser: bool) -> None:
    calls = Calls(settings, chosen, key)
    try:
        viewer = Viewer(calls, port)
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
