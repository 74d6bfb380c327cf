"""Finds the program that holds a socket."""

import os
import re
import socket
import struct
from contextlib import suppress
from typing import Any

from .framing import Channel

_NETLINK_SOCK_DIAG, _BY_FAMILY, _IS_REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_INODE_AT = 84
_INTERPRETER = re.compile(r"(python|node|ruby|perl)[\d.]*")


async def owner(channel: Channel, source: str, source_port: int, address: str, port: int) -> dict[str, Any]:
    target = f"socket:[{_inode(source, source_port, address, port)}]"
    for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int, reverse=True):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") == target:
                        return {"program": _name(pid)}
    return {}


def _inode(source: str, source_port: int, address: str, port: int) -> int:
    """By sock_diag, as reading /proc/net/tcp walks the whole host's table, and takes a hundred times as long."""
    request = struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY)
    request += struct.pack(
        "!HH16s16s", source_port, port, socket.inet_aton(source), socket.inet_aton(address)
    )
    request += struct.pack("=III", 0, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHHII", 16 + len(request), _BY_FAMILY, _IS_REQUEST, 0, 0) + request)
        reply = kernel.recv(4096)
    if struct.unpack_from("=H", reply, 4) != (_BY_FAMILY,):
        raise FileNotFoundError
    return int(struct.unpack_from("=I", reply, _INODE_AT)[0])


def _name(pid: str) -> str:
    """An installed script, such as pip, goes by its own name and not its interpreter's."""
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        first, script, *_ = [*file.read(4096).decode(errors="replace").split("\0"), ""]
    name = os.path.basename(first.partition(" ")[0])
    return (os.path.basename(script) if _INTERPRETER.fullmatch(name) and "bin/" in script else name)[:100]
