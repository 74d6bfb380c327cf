"""Runs in the sidecar: carries the namespace's connections and DNS queries to an owner that is elsewhere."""

import asyncio
import socket
from contextlib import suppress

from .loop import Stdio, start
from .sidecar import MOST_CONNECTIONS, PLACE
from .sockets import carry

_SO_ORIGINAL_DST = 80


async def relay(listener: socket.socket, queries: socket.socket) -> None:
    def ask() -> None:
        with suppress(OSError):
            message, (address, port) = queries.recvfrom(4096)
            owner.send_datagram(PLACE.pack(port, socket.inet_aton(address)) + message)

    def answer(payload: bytes) -> None:
        port, address = PLACE.unpack_from(payload)
        with suppress(OSError):
            queries.sendto(payload[PLACE.size :], (socket.inet_ntoa(address), port))

    async def accept() -> None:
        while True:
            await places.acquire()
            try:
                sock, source = await loop.sock_accept(listener)
                port, address = PLACE.unpack_from(sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16), 2)
            except OSError:
                places.release()
                await asyncio.sleep(0)
            else:
                channel = owner.open({"address": socket.inet_ntoa(address), "port": port, "source": source})
                start(carry(sock, channel)).add_done_callback(lambda _: places.release())

    loop, places = asyncio.get_running_loop(), asyncio.Semaphore(MOST_CONNECTIONS)
    owner = Stdio(on_datagram=answer)
    listener.setblocking(False)
    queries.setblocking(False)
    loop.add_reader(queries, ask)
    start(accept())
    await owner.run()
