"""Reads and writes files and trees, with no more right to them than a command has."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO

from .framing import CHUNK_BYTES, Channel
from .trees import FILE, FOLDER, HEAD, LINK, UNREADABLE, Entry, listing, pruning


async def read(channel: Channel, path: str) -> None:
    with _regular(path, "rb") as file:
        while data := file.read(CHUNK_BYTES):
            await channel.send(data)


async def write(channel: Channel, path: str, is_program: bool = False) -> None:
    _make_folder(os.path.dirname(path))
    with _regular(path, "wb") as file:
        while data := await channel.receive():
            _write_all(file, data)
        if is_program:
            os.fchmod(file.fileno(), 0o755)


async def names(channel: Channel, path: str) -> None:
    await channel.send(b"\0".join(os.listdir(os.fsencode(path))))


async def status(channel: Channel, path: str) -> None:
    found = os.stat(path)
    about = {"is_folder": stat.S_ISDIR(found.st_mode), "inode": found.st_ino, "path": os.path.realpath(path)}
    await channel.send(json.dumps(about).encode())


async def remove(channel: Channel, path: str) -> None:
    _remove(path)


async def list_tree(channel: Channel, path: str, pruned_names: list[str], left_out: list[str]) -> None:
    found = listing(path, pruning({*pruned_names}, {*left_out}))
    await channel.send(os.fsencode("\0".join(map("\0".join, found.items()))))


async def get_files(channel: Channel, path: str) -> None:
    names, batch = bytearray(), bytearray()
    while data := await channel.receive():
        names += data
    for piece in _entries(path, os.fsdecode(bytes(names)).split("\0")[:-1]):
        batch += piece
        if len(batch) >= CHUNK_BYTES:
            await channel.send(bytes(batch))
            batch.clear()
    await channel.send(bytes(batch))


async def put_tree(channel: Channel, path: str) -> None:
    received = bytearray()

    async def take(count: int, *, whole: bool = True) -> bytes:
        while len(received) < (count if whole else 1) and (data := await channel.receive()):
            received.extend(data)
        taken = bytes(received[:count])
        del received[:count]
        return taken

    _make_folder(path)
    folders = []
    while head := await take(HEAD.size):
        kind, mode, mtime, size, length = HEAD.unpack(head)
        place = f"{path}/{os.fsdecode(await take(length))}"
        if kind == FOLDER:
            if not os.path.isdir(place):
                _remove(place)
                os.mkdir(place)
            elif not os.access(place, os.W_OK | os.X_OK):
                _stamp(place, 0o700, mtime)
            folders.append((place, mode, mtime))
        elif kind == LINK:
            _remove(place)
            os.symlink(await take(size), place)
        else:
            _remove(place)
            with _regular(place, "wb") as file:
                try:
                    while size and (data := await take(size, whole=False)):
                        size -= _write_all(file, data)
                finally:
                    if size:
                        _remove(place)
                _stamp(file.fileno(), mode, mtime)
    for folder in reversed(folders):  # last, as one may be read-only
        _stamp(*folder)


def _entries(top: str, names: list[str]) -> Iterator[bytes]:
    for name in names:
        path, file = os.path.join(top, name) if name else top, None
        try:
            found = os.lstat(path)
            entry = Entry(FILE, found.st_mode, int(found.st_mtime), found.st_size, name)
            if stat.S_ISDIR(found.st_mode):
                os.scandir(path).close()
                yield entry._replace(kind=FOLDER).holding(b"")
            elif stat.S_ISLNK(found.st_mode):
                yield entry._replace(kind=LINK).holding(os.readlink(os.fsencode(path)))
            elif stat.S_ISREG(found.st_mode):
                file = _regular(path, "rb")
        except FileNotFoundError:
            pass
        except OSError as error:
            yield Entry(UNREADABLE, 0, 0, 0, name).holding(str(error.strerror).encode())
        if file:
            with file:
                yield from _content(entry, file)


def _content(entry: Entry, file: FileIO) -> Iterator[bytes]:
    if (left := entry.size) <= CHUNK_BYTES:
        yield entry.holding(file.read(left))
        return
    yield entry.packed()
    while left:
        if not (data := file.read(min(left, CHUNK_BYTES))):
            raise OSError(errno.EIO, "it shrank while it was being copied", file.name)
        left -= len(data)
        yield data


def _regular(path: str, mode: str) -> FileIO:
    file = FileIO(
        path, mode, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    )
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EIO, "it is not a regular file", path)
    return file


def _write_all(file: FileIO, data: bytes) -> int:
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError as error:
        cause = "it is over the disk budget: raise --disk" if error.errno == errno.EFBIG else error.strerror
        raise OSError(error.errno, cause, file.name) from None
    return len(data)


def _make_folder(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None


def _remove(path: str) -> None:
    """If it cannot go, as a mounted file cannot, it may still be written over."""
    with suppress(OSError):
        os.unlink(path)


def _stamp(place: str | int, mode: int, mtime: int) -> None:
    with suppress(PermissionError):  # it was there, and is someone else's
        os.chmod(place, mode)
        os.utime(place, (mtime, mtime))
