"""The host's files: descriptors, locks, whole writes, and where paths lead."""

import errno
import fcntl
import json
import os
import resource
import stat
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter

from keyless.spec.errors import DiskError

_SOCKET_PATH_BYTES = 100
_POLL_SECONDS = 0.05


def allow_many_descriptors() -> None:
    """The usual limit of 1024 is less than one sandbox's connections can need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Whether this block holds the lock. The file exists only while someone does."""
    with writing(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        try:
            yield held
        finally:
            if held:
                path.unlink(missing_ok=True)


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[None]:
    import trio

    while True:
        with try_lock(path) as held:
            if held:
                yield
                return
        await trio.sleep(_POLL_SECONDS)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = ": make room on its disk" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise DiskError(f"cannot write {path} ({error.strerror}){fix}") from None


def write_whole(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one. It keeps its mode and owner, and a new one is private."""
    path = path.resolve()
    with writing(path):
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".keyless-")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                with suppress(FileNotFoundError, PermissionError):
                    os.fchmod(descriptor, stat.S_IMODE((before := path.stat()).st_mode))
                    os.fchown(descriptor, before.st_uid, before.st_gid)
                os.fsync(descriptor)
            Path(temporary).replace(path)
        finally:
            Path(temporary).unlink(missing_ok=True)


def write_record(path: Path, data: object) -> None:
    write_whole(path, json.dumps(data).encode())


def read_record[T](path: Path, kind: type[T]) -> T | None:
    """None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return TypeAdapter(kind).validate_python(
            json.loads(path.read_bytes())
        )  # its parser takes only UTF-8 names
    return None


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name to bind or connect by. A socket's path is limited, so a long one goes by way of a link."""
    if len(os.fsencode(path)) < _SOCKET_PATH_BYTES:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "in").symlink_to(path.parent)
        yield f"{folder}/in/{path.name}"


def is_within(path: Path, folder: Path) -> bool:
    """Whether whoever can write in the folder can change what the path leads to."""
    real = Path(os.path.realpath(folder))
    return any(real in step.parents for step in steps_to(path)) or Path(os.path.realpath(path)) == real


def steps_to(path: Path, links_left: int = 40) -> Iterator[Path]:
    """Every folder, link and file that opening the path passes through, each by its real place."""
    path = path.absolute()
    here = Path(path.anchor)
    for part in path.parts[1:]:
        here = here.parent if part == ".." else here / part
        if part != "..":
            yield here
        if os.path.islink(here) and links_left:  # noqa: PTH114 - Path's raises where we may not look
            yield from steps_to(here.parent / here.readlink(), links_left // 2)
            here = Path(os.path.realpath(here))
