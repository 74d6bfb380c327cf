"""One guest's calls. Whatever it answers, memory stays bounded and every wait ends."""

import errno
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import Annotated, Any, NoReturn, Protocol

import trio
from pydantic import BaseModel, ConfigDict, Field

from keyless.guest.multiplexer import TrioMultiplexer
from keyless.guest.program.framing import Channel
from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import ExecError, file_error, too_large
from keyless_gateway import Broken, ByteStream, Socket
from keyless_policies.errors import KeylessError

SILENT_SECONDS = 120
CONFIRM_SECONDS = 20
NONSENSE = "the sandbox was stopped, because its guest stopped making sense"
SILENCE = "the sandbox was stopped, because its guest stopped answering"

MOST_ENTRIES = 2_000_000

_WHOLE_FILE_SECONDS = 600
_LISTING_BYTES = 512 * 1024**2
_STATUS_BYTES = 64 * 1024


class GuestStream(ByteStream, Protocol):
    complaints: bytes  # the end of its stderr


class Note(BaseModel):
    model_config = ConfigDict(defer_build=True, strict=True)
    pid: Annotated[int, Field(gt=1, lt=2**31)] | None = None
    code: Annotated[int, Field(ge=0, le=255)] | None = None
    oom_kills: int = 0
    ended: bool | None = None  # whether all of a command is gone, if that was asked for
    error: str = ""  # an errno's name, as the numbers differ between systems
    cause: str = ""
    path: str = ""
    program: str = ""
    count: int = 0
    digests: dict[str, str] = {}


class Status(BaseModel):
    model_config = ConfigDict(defer_build=True, strict=True)
    is_folder: bool
    inode: int
    path: str  # with no link in it


class Guest:
    """Once it is gone, its calls raise `lost`, with the reason."""

    def __init__(
        self, stream: GuestStream, lost: type[KeylessError], why_gone: str, locate: Callable[[str], str] = str
    ) -> None:
        self.gone = trio.Event()
        self.why_gone = why_gone
        self.locate = locate
        self._stream = stream
        self._lost = lost
        self._heard = trio.Event()
        self._scope = trio.CancelScope()
        self._multiplexer = TrioMultiplexer(on_datagram=lambda _: self._heard.set())

    async def run(self) -> None:
        try:
            with self._scope, closing(self._stream):
                if not await self._multiplexer.run(self._stream):
                    self.give_up(NONSENSE)
        finally:
            self.gone.set()
            self._heard.set()

    async def why_not_ready(self) -> str | None:
        with trio.move_on_after(SILENT_SECONDS):
            await self._heard.wait()
            if not self.gone.is_set():
                return None
        self.give_up(SILENCE)
        words = (self._stream.complaints + self._multiplexer.unread[:1000]).decode(errors="replace").strip()
        return words or "it gave no reason"

    def give_up(self, why: str) -> None:
        if not self.gone.is_set():
            self.why_gone = why
            self.gone.set()
        self._multiplexer.break_off()
        self._scope.cancel()

    def check_alive(self) -> None:
        if self.gone.is_set() or self._multiplexer.is_over:
            raise self._lost(self.why_gone)

    def fail(self, why: str) -> NoReturn:
        self.give_up(self.why_gone if self._multiplexer.is_over else why)
        raise self._lost(self.why_gone) from None

    def open(self, call: str, **request: Any) -> Channel:
        self.check_alive()
        try:
            return self._multiplexer.open({"do": call, **request})
        except ValueError as error:
            raise ExecError(f"the command could not be started: {error}") from None

    async def next_note(self, channel: Channel) -> Note:
        """Raises Broken."""
        try:
            return Note.model_validate(await channel.next_note())
        except ValueError:
            self.fail(NONSENSE)

    async def read(self, path: str, limit: int) -> bytes:
        return await self._collect("read", path, limit)

    async def names(self, path: str) -> list[str]:
        return sorted(await self._words("names", path, MOST_ENTRIES))

    async def status(self, path: str) -> Status:
        try:
            return Status.model_validate(json.loads(await self._collect("status", path, _STATUS_BYTES)))
        except (ValueError, RecursionError):
            self.fail(NONSENSE)

    async def write(self, path: str, content: bytes, *, is_program: bool = False) -> None:
        async with self._call("write", path, is_program=is_program) as channel:
            await self._patiently(channel.send(content), _WHOLE_FILE_SECONDS)

    async def put_tree(self, folder: str, pieces: Iterator[bytes]) -> None:
        """The pieces are made in a thread."""

        def next_batch() -> bytes:
            batch = bytearray()
            while len(batch) < CHUNK_BYTES and (piece := next(pieces, None)) is not None:
                batch += piece
            return bytes(batch)

        async with self._call("put_tree", folder) as channel:
            while batch := await trio.to_thread.run_sync(next_batch):
                await self._patiently(channel.send(batch))

    async def remove(self, path: str) -> None:
        """If it is there, and can be."""
        await self._collect("remove", path, 0)

    async def list_tree(
        self, path: str, pruned_names: Sequence[str] = (), left_out: Sequence[str] = ()
    ) -> dict[str, str]:
        """As `trees.listing` has it."""
        words = await self._words(
            "list_tree", path, 2 * MOST_ENTRIES, pruned_names=pruned_names, left_out=left_out
        )
        if len(words) % 2 or not all(words[1::2]):
            self.fail(NONSENSE)
        return dict(zip(words[::2], words[1::2], strict=True))

    async def get_files(
        self, path: str, names: Sequence[str], consume: Callable[[Iterator[bytes]], None]
    ) -> None:
        """`consume` runs in a thread."""

        async def receive() -> bytes:
            if not (data := await self._patiently(channel.receive())):
                await self._check_result(channel, path)
            return data

        with closing(channel := self.open("get_files", path=self.locate(path))):
            try:
                await self._patiently(channel.send(os.fsencode("\0".join([*names, ""]))))
                await channel.send_eof()
                await trio.to_thread.run_sync(consume, iter(lambda: trio.from_thread.run(receive), b""))
            except Broken:
                self.fail(NONSENSE)

    async def connect(self, port: int) -> ByteStream:
        """To a port on the sandbox's loopback. Raises Broken if nothing listens there."""
        channel = self.open("connect", port=port)
        try:
            if (note := await self._patiently(self.next_note(channel))).error:
                raise Broken(f"nothing answers on port {port} ({note.error})")
        except BaseException:
            channel.close(reset=True)
            raise
        return channel

    async def owner_of(self, socket: Socket) -> str:
        """The name of the program that holds it, if this guest can see one."""
        with suppress(Broken, self._lost), closing(self.open("owner", **socket._asdict())) as channel:
            return (await self.next_note(channel)).program
        return ""

    async def signal_others(self, name: str) -> int:
        """All that commands have left running, of any user. Returns how many those are."""
        with closing(self.open("signal_others", name=name)) as channel:
            try:
                return (await self._patiently(self.next_note(channel))).count
            except Broken:
                self.fail(NONSENSE)

    async def end(self, leader: int | None) -> bool:
        """Whether it confirms that a command's processes, or all, are gone."""
        with (
            suppress(Broken, self._lost),
            trio.move_on_after(CONFIRM_SECONDS),
            closing(self.open("end", leader=leader)) as channel,
        ):
            return bool((await self.next_note(channel)).ended)
        return False

    async def leave(self) -> None:
        """It ends what it started, and then itself."""
        with suppress(self._lost), trio.move_on_after(CONFIRM_SECONDS):
            self.open("leave")
            await self.gone.wait()
        self.give_up("its user's processes were ended")

    async def _words(self, call: str, path: str, most: int, **request: Any) -> list[str]:
        listing = await self._collect(call, path, _LISTING_BYTES, **request)
        if listing.count(0) >= most:
            raise file_error(errno.EFBIG, path, f"it holds over {MOST_ENTRIES} files")
        return os.fsdecode(listing).split("\0") if listing else []

    async def _collect(self, call: str, path: str, limit: int, **request: Any) -> bytes:
        async def receive_all() -> None:
            while data := await self._patiently(channel.receive()):
                content.extend(data)
                if len(content) > limit:
                    raise too_large(path, limit)

        content = bytearray()
        async with self._call(call, path, **request) as channel:
            await self._patiently(receive_all(), _WHOLE_FILE_SECONDS)
        return bytes(content)

    @asynccontextmanager
    async def _call(self, call: str, path: str, **request: Any) -> AsyncIterator[Channel]:
        channel = self.open(call, path=self.locate(path), **request)
        try:
            with suppress(Broken):  # its last note says why
                yield channel
                await channel.send_eof()
            await self._check_result(channel, path)
        finally:
            channel.close(reset=True)

    async def _check_result(self, channel: Channel, path: str) -> None:
        try:
            note = await self._patiently(self.next_note(channel))
        except Broken:
            self.fail(NONSENSE)
        if note.error:
            number = getattr(errno, note.error, None)
            place = path if note.path in ("", self.locate(path)) else note.path
            raise file_error(number if isinstance(number, int) else errno.EIO, place, note.cause)

    async def _patiently[T](self, work: Awaitable[T], seconds: float = SILENT_SECONDS) -> T:
        with trio.move_on_after(seconds):
            return await work
        self.fail(SILENCE)
