"""Fails any dial or lookup beyond loopback, in the test process and in every Python that it starts."""

import ipaddress
import os
import sys


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")


def _audit(event, args):
    if event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_loopback(host):
        # The gateway survives any error, so raising alone would go unseen.
        with open(os.environ["TEST_STRAY_TRAFFIC"], "a") as record:  # noqa: PTH123
            print(event, host, file=record)
        raise RuntimeError(f"tests may not reach {host}")


sys.addaudithook(_audit)
