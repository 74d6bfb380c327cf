"""Shows a response to the inspectors that its grant names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

from mitmproxy.http import Response

from keyless_gateway import limits
from keyless_gateway.errors import Refusal
from keyless_gateway.http.channel import Channel
from keyless_gateway.inspectors.seam import Editor, Reply, Watcher
from keyless_gateway.scrub.codings import coding_named, decode_whole, unscrubbable
from keyless_gateway.scrub.response import drop_checksums


async def rewritten(reply: Reply, upstream: Channel, hold: Callable[[int], None]) -> tuple[bytes, int]:
    """The whole body and how many values were taken out, if any inspector rewrites it. The head is changed to match."""
    rewriters = [
        each for inspector, wanted in reply.grant.watching if (each := inspector.rewriter(wanted, reply))
    ]
    if not rewriters:
        return b"", 0
    headers, most = reply.head.headers, min(each.most_bytes for each in rewriters)
    if reply.head.status_code in (101, 206):
        raise unscrubbable("it has to be read whole, and is not a whole document")
    body = await upstream.read_all(most, hold)
    if body is not None:
        body = decode_whole(headers.pop("content-encoding", ""), body, most)
    if body is None:
        raise unscrubbable(f"it has to be read whole, and is over the limit of {most // limits.MIB} MiB")
    for rewriter in rewriters:
        body = rewriter.rewrite(body)
    hold(len(body))
    if upstream.has_body:
        drop_checksums(headers)
        headers.pop("transfer-encoding", None)
        headers["content-length"] = str(len(body))
    return body, sum(each.count for each in rewriters)


def watching(reply: Reply, more: Sequence[Watcher]) -> Callable[[bytes], Iterator[bytes]] | None:
    """What to give each piece of the body. It yields nothing of use, after each bounded piece of work."""
    watchers = [
        each for inspector, wanted in reply.grant.watching if (each := inspector.watcher(wanted, reply))
    ] + list(more)

    def feed(data: bytes) -> Iterator[bytes]:
        for plain in coding.decode(data) if coding else (data,):
            for watcher in watchers:
                watcher(plain)
            yield b""

    with suppress(Refusal):  # what cannot be read shows them nothing, and so opens nothing
        coding = coding_named(reply.head.headers.get("content-encoding", "")) if watchers else None
        return feed if watchers else None
    return None


class Editing:
    """A response on its way through the editors. Its head is changed to match."""

    def __init__(self, head: Response, editors: list[Editor]) -> None:
        self._editors = editors
        self._coding = coding_named(head.headers.pop("content-encoding", ""))
        head.headers.pop("content-length", None)
        drop_checksums(head.headers)

    def feed(self, data: bytes) -> Iterator[bytes]:
        for piece in self._coding.decode(data) if self._coding else (data,):
            yield reduce(lambda text, editor: editor.feed(text), self._editors, piece)

    def finish(self) -> bytes:
        if self._coding and not self._coding.complete:
            raise unscrubbable("its body ends too early")
        return reduce(lambda text, editor: editor.feed(text) + editor.finish(), self._editors, b"")


def editing(reply: Reply, more: Sequence[Editor]) -> Editing | None:
    editors = [
        each for inspector, wanted in reply.grant.watching if (each := inspector.editor(wanted, reply))
    ]
    return Editing(reply.head, [*editors, *more]) if editors or more else None
