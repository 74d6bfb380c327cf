"""Moves objects from one side to the other."""

import hashlib
import re
import tempfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import IO

import trio

from keyless.spec.command import CHUNK_BYTES, Capture, chunks_of
from keyless.workspaces.git.inside import Inside
from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.side import GitError, Side
from keyless.workspaces.unpacking import Unpacker

PACKING = ("pack-objects", "-q", "--revs", "--delta-base-offset", "--missing=allow-promisor")

_LOOSE_OBJECTS = 100  # as git's own fetch has it
# Old histories have these, and they do no harm.
_FORGIVEN = """zeroPaddedFilemode badTimezone badDate badDateOverflow zeroPaddedDate badEmail badName missingEmail
    missingNameBeforeEmail missingSpaceBeforeDate missingSpaceBeforeEmail"""
_LFS_OBJECT = re.compile(r"(\w\w)/(\w\w)/\1\2[0-9a-f]{60}")


def revisions(wanted: Iterable[str], known: Iterable[str]) -> str:
    return "".join([*(f"{each}\n" for each in wanted), *(f"^{each}\n" for each in known)])


async def carry(source: Side, target: Side, asked: str, most_bytes: float) -> None:
    """The target's git checks each object, and that none which they need is missing."""

    async def spool(data: bytes) -> None:
        if file.tell() + len(data) > most_bytes:
            raise GitError(f"the commits of {source} are over the disk budget: raise --disk")
        file.write(data)

    try:
        with tempfile.TemporaryFile() as file:
            await source.pipe([*PACKING, "--stdout"], chunks_of(asked.encode()), spool)
            file.seek(8)
            words = (
                ["unpack-objects", "-q"]
                if int.from_bytes(file.read(4)) < _LOOSE_OBJECTS
                else ["index-pack", "--stdin"]
            )
            strict = "--strict=" + ",".join(f"{name}=ignore" for name in _FORGIVEN.split())
            await target.pipe([*words, strict], _content_of(file), Capture(0))
    except OSError as error:
        raise GitError(f"the commits of {source} cannot be kept on their way: {error.strerror}") from None


async def bring_large_files(inside: Inside, host: OnHost, most_bytes: int) -> None:
    """Git LFS's. Each is named for its content, so a wrong one is easy to tell."""
    guest, store, place = inside.container.guest, host.common / "lfs/objects", f"{inside.git_dir}/lfs/objects"
    try:
        listing = await guest.list_tree(place)
    except (FileNotFoundError, NotADirectoryError):
        return
    if names := [name for name in listing if _LFS_OBJECT.fullmatch(name) and not (store / name).exists()]:
        with tempfile.TemporaryDirectory(prefix="keyless-", dir=host.common) as folder:
            await Unpacker(Path(folder), most_bytes).take(guest, place, names)
            await trio.to_thread.run_sync(_keep_those_that_are_right, Path(folder), names, store)


def _keep_those_that_are_right(folder: Path, names: list[str], store: Path) -> None:
    for path in (folder / name for name in names):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == path.name:
                    (target := store / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(target)


async def _content_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while data := file.read(CHUNK_BYTES):
        yield data
