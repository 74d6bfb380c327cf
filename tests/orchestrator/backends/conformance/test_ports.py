"""Ports that open on the host, and the host's that open inside."""

import socket
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest

from keyless import Sandbox, UsageError
from keyless_gateway import claim_port
from tests.support.servers import free_port, listens
from tests.support.waiting import eventually

STATUS = "curl -so /dev/null -w '%{http_code} '"


@contextmanager
def host_server(address="127.0.0.1"):
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

    with Server((address, 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def rows(box, count):
    def finished():
        found = [row for row in box.egress() if row["kind"] != "dns" and row["ms"] is not None]
        return len(found) >= count and found

    return eventually(finished)


def test_a_server_on_the_sandboxs_loopback_opens_on_the_hosts_and_is_recorded():
    port = free_port()
    with Sandbox(publish=port) as box, host_server() as taken:
        box.exec(f"head -c 5000000 /dev/zero >large; python3 -m http.server -b 127.0.0.1 {port} &")
        box.exec(f"until curl -s localhost:{port}; do sleep 0.1; done", timeout=30)
        assert (box.publish(port), len(urlopen(f"http://localhost:{port}/large").read())) == (port, 5_000_000)
        (row,) = rows(box, 1)
        assert (row["kind"], row["port"], row["host_port"], row["sent"] > 5_000_000) == (
            "published",
            port,
            port,
            True,
        )
        with pytest.raises(UsageError, match="already in use"):
            box.publish(port, taken)
        other = box.publish(taken)
        assert other != taken
        with pytest.raises(ConnectionError):
            urlopen(f"http://127.0.0.1:{other}/")
        assert "nothing answers" in rows(box, 2)[1]["error"]
        with socket.socket() as elsewhere:
            assert elsewhere.connect_ex(("127.0.0.2", port))
    assert not listens(port)


def test_only_the_named_ports_of_the_host_open_inside_and_never_our_own():
    with host_server() as plain, host_server() as narrowed, host_server() as closed:
        rule = {"host": f"localhost:{narrowed}", "methods": "GET"}
        with Sandbox({"allow": rule}, host_port=[plain, narrowed]) as box:
            urls = f"localhost:{plain} 127.0.0.1:{narrowed} '-XPUT localhost:{narrowed}' localhost:{closed}"
            assert box.exec(f"for url in {urls}; do {STATUS} $url; done").stdout == b"200 200 403 000 "
            assert [(row["kind"], row["host"], row["port"]) for row in rows(box, 3)] == [
                ("tcp", "localhost", plain),
                *[("http", "localhost", narrowed)] * 2,
            ]
            with claim_port(plain):
                assert box.exec(f"{STATUS} localhost:{plain}").stdout == b"000 "
                assert rows(box, 4)[3]["reason"] == "private_address"
                with pytest.raises(UsageError, match="keyless's own"):
                    Sandbox(host_port=plain).start()
            with pytest.raises(UsageError, match="leads to the host"):
                box.publish(plain)
