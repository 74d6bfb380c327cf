"""Runs in the sidecar: captures the namespace's traffic, and hands it over or relays it."""

import os
import socket
import struct
import subprocess
import sys

ADDRESS = "198.18.0.1"
PORT = 1  # no server of the sandbox's is likely to want this one
HANDOVER_PATH = "/handover/socket"
MOST_CONNECTIONS = 600
PLACE = struct.Struct("!H4s")  # a port and an address, as before each DNS message that is relayed

_AF_VSOCK = 40
_IFF_UP = 1
_ROUTES = f"""
address add {ADDRESS}/32 dev lo
route add default dev lo src {ADDRESS}
"""
_RULES = f"""
table ip keyless {{
    chain capture {{
        type nat hook output priority -100;
        HOST_PORTS
        ip daddr 127.0.0.0/8 return
        udp dport 53 dnat to {ADDRESS}:{PORT}
        meta l4proto tcp dnat to {ADDRESS}:{PORT}
    }}
    chain fail_at_once {{
        type filter hook output priority 0;
        ip daddr != {{ 127.0.0.0/8, {ADDRESS} }} meta l4proto udp reject
    }}
}}
"""


def check_confinement() -> None:
    for _, name in socket.if_nameindex():
        # Some kernels put tunnel stubs into every namespace. They are down, and nothing here can raise them.
        with open(f"/sys/class/net/{name}/flags") as flags:
            if name != "lo" and int(flags.read(), 16) & _IFF_UP:
                sys.exit(f"the engine gave the sandbox a network interface, {name}")
    try:
        socket.socket(_AF_VSOCK).close()
    except OSError:
        return
    sys.exit("the engine does not apply seccomp, so a vsock could reach its host")


def listen(host_ports: list[str]) -> tuple[socket.socket, socket.socket]:
    check_confinement()
    if subprocess.run(["ip", "-batch", "-"], input=_ROUTES.encode()).returncode:
        sys.exit("the sidecar could not set its routes")
    outward = "\n".join(
        f"ip daddr 127.0.0.1 tcp dport {port} dnat to {ADDRESS}:{PORT}" for port in host_ports
    )
    if subprocess.run(["nft", "-f", "-"], input=_RULES.replace("HOST_PORTS", outward).encode()).returncode:
        sys.exit("the engine's kernel lacks nftables with NAT: load the nf_tables and nft_nat modules")
    queries = socket.socket(type=socket.SOCK_DGRAM)
    queries.bind((ADDRESS, PORT))
    return socket.create_server((ADDRESS, PORT), backlog=1024), queries


def main() -> None:
    sockets = listen(sys.argv[2:])
    if sys.argv[1] == "relay":
        import asyncio  # only now, as it is most of the cost of starting

        from .relay import relay

        asyncio.new_event_loop().run_until_complete(relay(*sockets))
        os._exit(0)
    with socket.socket(socket.AF_UNIX) as owner:
        owner.connect(HANDOVER_PATH)
        socket.send_fds(owner, [b"."], [each.fileno() for each in sockets])
    # Our copies of the sockets close here. The container lasts until the owner closes its stdin.
    os.execvp("cat", ["cat"])
