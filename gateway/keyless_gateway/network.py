"""The only place where the gateway looks a name up or opens a connection."""

import socket
from collections.abc import Sequence
from ipaddress import ip_address
from typing import Protocol

import trio

from keyless_gateway.streams import ByteStream, SocketStream
from keyless_policies.addresses import Address

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305


class Network(Protocol):
    """Both methods raise OSError."""

    async def resolve(self, host: str) -> Sequence[Address]: ...

    async def connect(self, address: Address, port: int) -> ByteStream: ...


class SystemNetwork:
    async def resolve(self, host: str) -> Sequence[Address]:
        answers = await trio.socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(ip_address(answer[4][0]) for answer in answers))

    async def connect(self, address: Address, port: int) -> ByteStream:
        sock = trio.socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
        try:
            # Keeps a reply that is silent for a long time from being forgotten by a NAT on the way.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, "TCP_KEEPIDLE", 0x10), 60)  # 0x10 on macOS
            await sock.connect((str(address), port))
        except BaseException:
            sock.close()
            raise
        return SocketStream(sock)


async def connect_to_any(
    network: Network, addresses: Sequence[Address], port: int
) -> tuple[ByteStream, Address]:
    """Race the addresses, so that a dead route (often IPv6) costs a moment and not a time-out."""
    connected: list[tuple[ByteStream, Address]] = []
    errors: list[OSError] = [OSError("the name has no address")]

    async def attempt(address: Address, failed: trio.Event) -> None:
        try:
            connected.append((await network.connect(address, port), address))
            nursery.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(attempt, address, failed := trio.Event())
                with trio.move_on_after(_NEXT_ADDRESS_SECONDS):
                    await failed.wait()
        if not connected:
            raise errors[-1]
        return connected.pop(0)
    finally:
        for stream, _ in connected:
            stream.close()
