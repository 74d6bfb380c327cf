"""Files and folders as a stream of entries, each a head, a name and its content. The top one's name is empty."""

import os
import struct
from typing import NamedTuple

FILE, FOLDER, LINK, UNREADABLE = b"f", b"d", b"l", b"!"  # the last two hold their target, and the cause
HEAD = struct.Struct("!cHqQH")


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
