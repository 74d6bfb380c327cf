"""Files and folders as a listing, or as a stream of entries: each a head, a name and its content.

The top one's name is empty.
"""

import os
import stat
import struct
from collections.abc import Callable, Collection
from typing import NamedTuple

FILE, FOLDER, LINK, UNREADABLE = b"f", b"d", b"l", b"!"  # the last two hold their target, and the cause
HEAD = struct.Struct("!cHqQH")

Chooser = Callable[[str, list[os.DirEntry[str]]], list[os.DirEntry[str]]]  # given a folder's name and entries

_KINDS = {stat.S_IFREG: "f", stat.S_IFDIR: "d", stat.S_IFLNK: "l", stat.S_IFSOCK: "s"}


class Entry(NamedTuple):
    kind: bytes
    mode: int
    mtime: int
    size: int
    name: str

    def packed(self) -> bytes:
        name = os.fsencode(self.name)
        return HEAD.pack(self.kind, self.mode & 0o777, self.mtime, self.size, len(name)) + name

    def holding(self, content: bytes) -> bytes:
        return self._replace(size=len(content)).packed() + content


def stamp(status: os.stat_result) -> str:
    """It differs once a file has changed. Its first letter is the kind: f, d, l, s for a socket, or o."""
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "o")
    return f"{kind}{status.st_ctime_ns} {status.st_ino} {status.st_size} {status.st_mtime_ns}"


def changed_at(stamp: str) -> int:
    return int(stamp[1:].partition(" ")[0] or 0)


def identity(stamp: str) -> str:
    """It stays the same when a file, or a folder above it, is renamed."""
    return stamp.partition(" ")[2]


def pruning(names: Collection[str] = (), paths: Collection[str] = ()) -> Chooser:
    """Folders of those names are listed but not entered. Those paths are left out altogether."""

    def choose(folder: str, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
        if folder.rpartition("/")[2] in names:
            return []
        return (
            [each for each in entries if os.path.join(folder, each.name) not in paths] if paths else entries
        )

    return choose


def listing(top: str, choose: Chooser = lambda folder, entries: entries) -> dict[str, str]:
    """Each name with its stamp, folders before what they hold. One that cannot be read has the stamp `!`."""
    found = {"": stamp(os.lstat(top))}
    pending = [""] * (found[""][0] == "d")
    while pending:
        folder = pending.pop()
        start = f"{folder}/" if folder else ""
        try:
            with os.scandir(f"{top}/{folder}") as entries:
                chosen = choose(folder, list(entries))
            for entry in chosen:
                try:
                    found[start + entry.name] = made = stamp(entry.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
                if made[0] == "d":
                    pending.append(start + entry.name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            found[folder] = "!"
    return found
