"""The upstream, and the proxies that keyless is measured beside. Each ends TLS, adds a header, and opens TLS anew."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.pki import CA, HOST, KEY
from tests.support.servers import free_port, listens, nginx, server, shared_folder
from tests.support.waiting import eventually

BULK_BYTES = 200_000_000
EVENTS = 400

_SQUID = """
https_port 127.0.0.1:{port} accel no-vhost defaultsite={host} tls-cert={folder}/server.pem
cache_peer 127.0.0.1 parent {upstream} 0 no-query no-digest originserver tls tls-cafile={folder}/ca.pem ssldomain={host}
request_header_add X-Api-Key {key} all
http_access allow all
cache deny all
access_log none
cache_log /dev/null
pid_filename none
pinger_enable off
visible_hostname proxy.test
dns_nameservers 127.0.0.1
"""
_NGINX = """location / {{
    proxy_pass https://origin; proxy_http_version 1.1; proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;
    proxy_set_header Connection ""; proxy_set_header X-Api-Key {key};
    proxy_ssl_verify on; proxy_ssl_name {host}; proxy_ssl_trusted_certificate {folder}/ca.pem;
}}"""
_ADDON = f"""
def tls_start_server(data):
    data.conn.sni = "{HOST}"
def requestheaders(flow):
    flow.request.headers["authorization"] = flow.request.headers.get("authorization", "").replace("placeholder", "{KEY}")
    flow.request.stream = True
def responseheaders(flow):
    flow.response.stream = True
"""


class _Events(BaseHTTPRequestHandler):
    """Each event holds the time at which it was sent."""

    disable_nagle_algorithm = True

    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        count, pause = (int(part) for part in self.path.split("/")[2:])
        for _ in range(count):
            time.sleep(pause / 1000)
            self.wfile.write(b'data: {"sent": %d, "text": "%b"}\n\n' % (time.monotonic_ns(), b"word " * 20))


@contextmanager
def upstream(parent):
    """Yields its port."""
    folder = shared_folder(parent, "upstream")
    (folder / "small").write_bytes(b"word " * 204 + b"last")
    (folder / "bulk").write_bytes(os.urandom(BULK_BYTES))
    CA.cert_pem.write_to_path(parent / "ca.pem")
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", __name__, str(port)]) as events:
        try:
            eventually(lambda: listens(port))
            with nginx(
                folder, f"location /events {{ proxy_pass http://127.0.0.1:{port}; proxy_buffering off; }}"
            ) as (secure, _):
                yield secure
        finally:
            events.kill()


@contextmanager
def proxies(parent, upstream_port):
    """Yields their ports, by name."""
    folder, ports = shared_folder(parent, "proxies"), {name: free_port() for name in ("squid", "mitmdump")}
    CA.cert_pem.write_to_path(folder / "ca.pem")
    CA.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    known = {"folder": folder, "host": HOST, "key": KEY, "upstream": upstream_port}
    (folder / "squid.conf").write_text(_SQUID.format(port=ports["squid"], **known))
    (folder / "addon.py").write_text(_ADDON)
    options = {
        "confdir": folder,
        "ssl_verify_upstream_trusted_ca": folder / "ca.pem",
        "keep_host_header": "true",
    }
    mitmdump = [
        Path(sys.executable).with_name("mitmdump"),
        "-q",
        "-s",
        folder / "addon.py",
        "--certs",
        folder / "server.pem",
    ]
    mitmdump += ["--mode", f"reverse:https://127.0.0.1:{upstream_port}@127.0.0.1:{ports['mitmdump']}"]
    mitmdump += [f"--set={name}={value}" for name, value in options.items()]
    with ExitStack() as stack:
        origin = f"upstream origin {{ server 127.0.0.1:{upstream_port}; keepalive 32; keepalive_requests 100000000; }}"
        ports["nginx"], _ = stack.enter_context(nginx(folder, _NGINX.format(**known), origin))
        stack.enter_context(server(["squid", "-N", "-f", str(folder / "squid.conf")], ports["squid"], folder))
        stack.callback(stack.enter_context(subprocess.Popen(mitmdump)).kill)
        eventually(lambda: listens(ports["mitmdump"]))
        yield {"direct": upstream_port, **ports}


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 1024
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), _Events).serve_forever()
