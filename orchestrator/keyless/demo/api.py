"""A small HTTPS API on loopback that wants one key."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from keyless_certs.authority import Authority

HOST = "api.example.test"


@contextmanager
def serve_api(key: str, authority: Authority, seen: list[str]) -> Iterator[int]:
    """Yields the port. Each Authorization header that arrives is added to `seen`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            seen.append(credential := self.headers.get("Authorization", ""))
            authenticated = credential == f"Bearer {key}"
            reply = {"you_sent": credential} if self.path == "/echo" else {"authenticated": authenticated}
            self.send_response(200 if authenticated else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode() + b"\n")

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = authority.server_context(HOST, ("http/1.1",)).wrap_socket(
            server.socket, server_side=True
        )
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
