"""The files that COPY, ADD and bind mounts read. They stay in archives, and never touch the host's folders."""

import hashlib
import io
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import IO

from keyless.images.dockerfiles.syntax import Unbuildable

type Fetch = Callable[[str], Awaitable[IO[bytes] | None]]

WILDCARD = re.compile(r"[*?\[]")

_MOST_LINKS = 40


@dataclass
class Item:
    entry: tarfile.TarInfo
    archive: tarfile.TarFile

    def open(self) -> IO[bytes] | None:
        return self.archive.extractfile(self.entry) if self.entry.isfile() else None


@dataclass
class Source:
    name: str
    items: dict[str, Item]  # by their paths from it. A file has only the empty one

    @property
    def is_folder(self) -> bool:
        return "" not in self.items or self.items[""].entry.isdir()

    def unpacked(self) -> "Source":
        """As ADD has it: an archive stands for its content."""
        with suppress(tarfile.TarError, EOFError, OSError):
            if not self.is_folder and (content := self.items[""].open()) and (items := items_in(content)):
                items.pop("", None)
                return Source(self.name, items)
        return self

    def digest(self) -> str:
        """Times do not count. It blocks."""
        digest = hashlib.sha256(repr(self.name).encode())
        first = dict[int, str]()
        for path, item in self.items.items():
            entry = item.entry
            digest.update(
                repr(
                    (path, entry.type, entry.mode, entry.uid, entry.gid, entry.size, entry.linkname)
                ).encode()
            )
            digest.update(repr(twin := first.setdefault(id(item), path)).encode())
            if twin == path and (content := item.open()):
                digest.update(hashlib.file_digest(content, "sha256").digest())  # type: ignore[call-overload]
        return digest.hexdigest()


def clean(path: str) -> str:
    """From the top, which it cannot climb out of."""
    return posixpath.normpath("/" + path.lstrip("/"))[1:]


def items_in(file: IO[bytes]) -> dict[str, Item]:
    """A hard link shares its item with what it names, which may not be copied."""
    file.seek(0)
    archive, items = tarfile.open(fileobj=file), dict[str, Item]()  # noqa: SIM115 - it ends with the file
    for entry in archive:
        twin = items.get(clean(entry.linkname)) if entry.islnk() else None
        items |= {clean(entry.name): twin or Item(entry, archive)} if twin or not entry.islnk() else {}
    return items


def of_text(name: str, text: str) -> Source:
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        entry = tarfile.TarInfo("text")
        entry.size = len(content := text.encode())
        archive.addfile(entry, io.BytesIO(content))
    return Source(name, {"": items_in(file)["text"]})


class Tree:
    """A context, which it is given whole, or an image, from which it fetches a path at a time."""

    def __init__(self, items: dict[str, Item] | None = None, fetch: Fetch | None = None) -> None:
        self._fetch = fetch
        self._items: dict[str, Item] = {}
        self._children = defaultdict[str, dict[str, None]](dict)
        self._add(items or {})

    async def matching(self, pattern: str) -> list[Source]:
        parts = clean(pattern).split("/")
        fixed = next((depth for depth, part in enumerate(parts) if WILDCARD.search(part)), len(parts))
        start = await self._real("/".join(parts[:fixed]))
        if start is None and fixed == len(parts):
            raise Unbuildable(f"there is no {pattern}" + ", or it is ignored or private" * (not self._fetch))
        found = [] if start is None else [start]
        for part in parts[fixed:]:
            wanted = part.replace("[^", "[!")
            found = [
                posixpath.join(each, name)
                for each in found
                for name in self._children[each]
                if fnmatchcase(name, wanted)
            ]
        names = map(posixpath.basename, found) if parts[fixed:] else parts[-1:]
        reals = [await self._real(each) for each in found] if parts[fixed:] else found
        return [
            Source(name, dict(self._under(real)))
            for name, real in zip(names, reals, strict=False)
            if real is not None
        ]

    def _add(self, items: dict[str, Item]) -> None:
        self._items |= items
        for path in items:
            while path and posixpath.basename(path) not in self._children[parent := posixpath.dirname(path)]:
                self._children[parent][posixpath.basename(path)] = None
                path = parent

    async def _real(self, path: str) -> str | None:
        for _ in range(_MOST_LINKS):
            if path not in self._items and self._fetch and (file := await self._fetch(f"/{path}")):
                self._add(
                    {
                        clean(f"{posixpath.dirname(path)}/{name}"): item
                        for name, item in items_in(file).items()
                    }
                )
            parts = path.split("/")
            heads = ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1))
            if not (
                link := next(
                    (head for head in heads if head in self._items and self._items[head].entry.issym()), None
                )
            ):
                return path if path in self._items or self._children[path] or not path else None
            path = clean(
                posixpath.join(posixpath.dirname(link), self._items[link].entry.linkname) + path[len(link) :]
            )
        return None

    def _under(self, top: str) -> Iterator[tuple[str, Item]]:
        waiting = [top]
        while waiting:
            if (path := waiting.pop()) in self._items:
                yield path[len(top) :].lstrip("/"), self._items[path]
            waiting += [posixpath.join(path, name) for name in reversed(self._children[path])]
