"""Puts files into an image that is being built, where COPY would."""

import posixpath
import tarfile
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO

import trio

from keyless.backends.seam import Workbench
from keyless.images.dockerfiles.syntax import Unbuildable
from keyless.images.dockerfiles.trees import Item, Source


@dataclass
class Copy:
    sources: Sequence[Source]
    target: str  # a whole path, which ends in a slash if it must be a folder
    owner: str = ""
    mode: int | None = None

    async def apply(self, bench: Workbench) -> None:
        target, wanted = PurePosixPath(posixpath.normpath(self.target)), dict[PurePosixPath, Item | None]()
        is_folder = self.target.endswith("/") or len(self.sources) > 1 or await bench.is_folder(str(target))
        wanted |= dict.fromkeys([*reversed(target.parents), *[target] * bool(is_folder)])
        for source in self.sources:
            start = target / source.name if is_folder and not source.is_folder else target
            wanted |= {start / path: item for path, item in source.items.items()}
        # A folder's entry would replace a link to one, such as /bin.
        kept, missing = dict[PurePosixPath, Item | None](), set[PurePosixPath]()
        for path, item in wanted.items():
            if item and not item.entry.isdir():
                kept[path] = item
            elif path.name and (path.parent in missing or not await bench.is_folder(str(path))):
                kept[path] = item
                missing.add(path)
            elif item and path != target and await bench.is_folder(str(path), by_a_link=False):
                kept[path] = item
        with tempfile.TemporaryFile() as file:
            await trio.to_thread.run_sync(self._pack, file, kept, await _ids_of(self.owner, bench))
            await bench.put(file)

    def _pack(
        self, file: IO[bytes], items: dict[PurePosixPath, Item | None], ids: tuple[int, int] | None
    ) -> None:
        with tarfile.open(fileobj=file, mode="w") as archive:
            first = dict[int, str]()
            for path, item in items.items():
                entry = tarfile.TarInfo(str(path)[1:])
                entry.type, entry.mode, entry.mtime = tarfile.DIRTYPE, 0o755, int(time.time())
                if item:
                    for name in (
                        "type",
                        "mode",
                        "mtime",
                        "uid",
                        "gid",
                        "size",
                        "linkname",
                        "devmajor",
                        "devminor",
                    ):
                        setattr(entry, name, getattr(item.entry, name))
                    entry.type = tarfile.REGTYPE if entry.isfile() else entry.type
                    entry.mode = entry.mode if self.mode is None or entry.issym() else self.mode
                entry.uid, entry.gid = ids or (entry.uid, entry.gid)
                if entry.isfile() and (twin := first.setdefault(id(item), entry.name)) != entry.name:
                    entry.type, entry.linkname, entry.size = tarfile.LNKTYPE, twin, 0
                archive.addfile(entry, item.open() if item and entry.isfile() else None)
            end = archive.offset + 2 * tarfile.BLOCKSIZE
        file.truncate(end)  # Podman can fail on the padding after that
        file.seek(0)


async def _ids_of(owner: str, bench: Workbench) -> tuple[int, int] | None:
    async def numbers(name: str, table: str) -> list[int]:
        if name.isdecimal() or name == "root":
            return [0 if name == "root" else int(name)]
        rows = (line.split(":") for line in (await bench.read(table)).decode(errors="replace").splitlines())
        for row in (row for row in rows if row[0] == name):
            if found := [int(each) for each in row[2 : 3 + (table == "/etc/passwd")] if each.isdecimal()]:
                return found
        raise Unbuildable(f"{table} has no {name}")

    user, _, group = owner.partition(":")
    if not user:
        return None
    ids = await numbers(user, "/etc/passwd")
    return ids[0], (await numbers(group, "/etc/group") if group else ids)[-1]
