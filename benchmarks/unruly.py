"""An upstream that echoes the key, and misbehaves on request. It writes down every path that it is asked for."""

import gzip
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from ssl import PROTOCOL_TLS_SERVER, SSLContext

from tests.support.pki import CA, HOST
from tests.support.servers import free_port, listens
from tests.support.waiting import eventually


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        self.server.seen.write(f"{self.path}\n".encode())
        key, kind = self.headers["authorization"].encode(), self.path.split("/")[1]
        self.rfile.read(int(self.headers.get("content-length", 0)))
        pieces = {"gzip": [gzip.compress(key)], "stream": [key[:20], key[20:]] * 20, "upload": [b"ok"]}.get(
            kind, [key]
        )
        length = sum(map(len, pieces)) + (kind in ("reset", "truncate", "stall"))
        coding = b"Content-Encoding: gzip\r\n" * (kind == "gzip")
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n%b\r\n" % (length, coding))
        for piece in pieces:
            self.wfile.write(piece)
            time.sleep({"stream": 0.005, "stall": 5}.get(kind, 0))
        if kind == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        self.close_connection |= kind in ("reset", "truncate", "stall")

    do_PUT = do_GET


@contextmanager
def unruly_upstream(seen):
    """In a process of its own, so that it shares no fault with the gateway. Yields its port."""
    with tempfile.NamedTemporaryFile() as pem:
        CA.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem.name)
        with subprocess.Popen(
            [sys.executable, "-m", __name__, str(port := free_port()), pem.name, seen]
        ) as process:
            try:
                eventually(lambda: listens(port))
                yield port
            finally:
                process.kill()


if __name__ == "__main__":
    (context := SSLContext(PROTOCOL_TLS_SERVER)).load_cert_chain(sys.argv[2])
    ThreadingHTTPServer.request_queue_size = 1024
    listener = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), _Handler)
    listener.socket = context.wrap_socket(listener.socket, server_side=True, do_handshake_on_connect=False)
    listener.seen = Path(sys.argv[3]).open("ab", buffering=0)  # noqa: SIM115
    listener.serve_forever()
