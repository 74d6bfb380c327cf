"""Rates and delays. The same clients run in a sandbox for keyless, and on the host's loopback for its peers."""

import re
import statistics
from contextlib import ExitStack, contextmanager

import trio

from benchmarks import peers
from keyless import Sandbox
from keyless.images import recipes
from tests.support import toolbox
from tests.support.pki import HOST, KEY
from tests.support.servers import server

LOAD = recipes.apt_step("bench-clients", "the benchmark's clients", "apt_install nghttp2-client")
UNBOUND = "open.example.test"

_SECONDS = 3
_READ_EVENTS = """
import json, sys, time
print(*(time.monotonic_ns() - json.loads(line[5:])["sent"] for line in iter(sys.stdin.buffer.readline, b"") if line.strip()))
"""


def image():
    return trio.run(toolbox.build, LOAD)


def policy(folder, port, rules=10, secrets=1):
    names = ["TOKEN", *(f"OTHER_{number}" for number in range(secrets - 1))]
    others = [
        {"host": f"host{number}.example.org", "methods": ["GET"], "paths": [f"/v{number}/**"]}
        for number in range(rules - 2)
    ]
    document = {
        "allow": [
            *others,
            {"host": HOST, "methods": ["GET"], "paths": ["/small", "/bulk", "/events/**"]},
            UNBOUND,
        ],
        "secrets": {
            name: {"to": HOST if name == "TOKEN" else f"{name.lower()}.example.net"} for name in names
        },
        "upstream": {
            "connect_to": {"*.example.test": f"127.0.0.1:{port}"},
            "ca": str(folder / "ca.pem"),
            "proxy": "none",
        },
    }
    prefixes = ("ghp_", "sk-ant-api03-", "hf_", "")
    return document, {
        name: KEY if name == "TOKEN" else f"{prefixes[at % 4]}{at:03}{KEY[:7:-1]}"
        for at, name in enumerate(names)
    }


class Client:
    def __init__(self, run, port=None):
        self._run = run
        self._h2load, self._curl = (
            (f"--connect-to=127.0.0.1:{port}", f"--connect-to ::127.0.0.1:{port} -k") if port else ("", "")
        )

    def requests(self, version):
        """1 KB responses a second, with eight requests under way."""
        shape = "--h1 -c 8" if version == 1 else "-c 2 -m 4"
        output = self._run(
            f'h2load {shape} -D {_SECONDS} {self._h2load} -H "authorization: Bearer $TOKEN" https://{HOST}/small'
        )
        if version == 2 and "protocol: h2" not in output:
            return None
        assert "0 3xx, 0 4xx, 0 5xx" in output, output
        return int(re.search(r"(\d+) 2xx", output)[1]) / _SECONDS

    def bulk(self, host=HOST):
        """Megabytes a second."""
        key = '-H "authorization: Bearer $TOKEN"' if host == HOST else ""
        size, speed = self._run(
            f"curl -fs --http1.1 {self._curl} {key} -o /dev/null -w '%{{size_download}} %{{speed_download}}' https://{host}/bulk"
        ).split()
        assert int(size) == peers.BULK_BYTES
        return float(speed) / 1e6

    def delays(self):
        """The median and the 99th percentile, in milliseconds."""
        fetch = f'curl -fsN --http1.1 {self._curl} -H "authorization: Bearer $TOKEN" https://{HOST}/events/{peers.EVENTS}/5'
        delays = [int(text) / 1e6 for text in self._run(f"{fetch} | python3 -c '{_READ_EVENTS}'").split()]
        assert len(delays) == peers.EVENTS
        return statistics.median(delays[20:]), statistics.quantiles(delays[20:], n=100)[98]


@contextmanager
def clients(folder, port):
    def sandboxed(wire="handover", **sizes):
        document, environ = policy(folder, port, **sizes)
        box = stack.enter_context(Sandbox(document, image=image(), environ=environ, wire=wire))
        return Client(lambda script: box.exec(script).stdout.decode())

    with ExitStack() as stack:
        ports = stack.enter_context(peers.proxies(folder, port))
        beside = stack.enter_context(
            server(
                ["sleep", "infinity"], port, folder, image_name=image(), environment={"TOKEN": "placeholder"}
            )
        )
        found = {
            name: Client(lambda script: beside.exec_run(["sh", "-c", script]).output.decode(), at)
            for name, at in ports.items()
        }
        yield {
            **found,
            "keyless": sandboxed(),
            "relay": sandboxed("relay"),
            "large policy": sandboxed(rules=1000, secrets=50),
        }


def measure(client):
    median, p99 = client.delays()
    return {
        "HTTP/1.1 requests/s": client.requests(1),
        "HTTP/2 requests/s": client.requests(2),
        "bulk MB/s, bound": client.bulk(),
        "bulk MB/s, unbound": client.bulk(UNBOUND),
        "event delay ms, median": median,
        "event delay ms, p99": p99,
    }
