"""The guest. Each channel is one call: a request, data both ways, and a last note with the result."""

import asyncio
import errno
import json
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from . import families, files, owners, sockets, standing, witness
from .commands import Commands
from .framing import Channel
from .loop import Broken, Stdio, start

_MESSAGE_CHARACTERS = 1000


def main() -> None:
    options = json.loads(sys.argv[1])
    if view := options.pop("view", None):
        standing.enter_view(**view)
    asyncio.new_event_loop().run_until_complete(_serve(**options))


async def _serve(file_bytes: int, is_contained: bool) -> None:
    async def leave(channel: Channel | None = None) -> None:
        if os.getpid() != 1:  # or the kernel does it
            await commands.end()
        os._exit(0)

    async def answer(channel: Channel, request: dict[str, Any]) -> None:
        try:
            channel.note(**await calls[request.pop("do")](channel, **request) or {})
        except Broken:
            pass
        except Exception as error:
            name = errno.errorcode.get(getattr(error, "errno", None) or errno.EIO, "EIO")
            cause, path = (
                getattr(error, "strerror", None) or repr(error),
                getattr(error, "filename", None) or "",
            )
            channel.note(error=name, cause=cause[:_MESSAGE_CHARACTERS], path=str(path)[:_MESSAGE_CHARACTERS])
        finally:
            channel.close()

    def accept(channel: Channel, request: dict[str, Any]) -> None:
        start(answer(channel, request))

    commands = Commands(standing.take_up(file_bytes, is_contained=is_contained), is_contained=is_contained)
    functions: list[Callable[..., Awaitable[dict[str, Any] | None]]] = [
        *(
            commands.run,
            commands.end,
            leave,
            sockets.connect,
            owners.owner,
            families.signal_others,
            witness.witness,
        ),
        *(files.read, files.write, files.names, files.status, files.remove),
        *(files.list_tree, files.get_files, files.put_tree),
    ]
    calls = {function.__name__: function for function in functions}
    await Stdio(accept).run()
    await leave()
