"""Looks for real values in a folder's files and in git's history, and remembers what was clean."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import trio

from keyless.backends import names
from keyless.guest.program import trees
from keyless.host.files import write_whole
from keyless.host.progress import Progress
from keyless.spec.command import Capture, chunks_of
from keyless.spec.errors import DiskError, WorkspaceError
from keyless.spec.settings import Settings
from keyless.workspaces import private
from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.side import lines
from keyless_gateway import Redactor

CLOCK_TICK_NS = 20_000_000  # a file can change again within one, and keep its stamp
_KEPT_SEARCHES = 64


class KeyInHistory(WorkspaceError):
    pass


class Search:
    def __init__(self, redactor: Redactor, settings: Settings, progress: Progress) -> None:
        self.redactor = redactor
        self.progress = progress
        self._settings = settings

    def files(self, top: Path, listing: Mapping[str, str], listed_at: int) -> list[str]:
        """Those that hold one. It blocks."""
        if not self.redactor.has_values:
            return []
        for name in self.redactor.secrets_in([os.fsencode("\n".join(listing))]):
            raise WorkspaceError(
                f"a file's name in {top} holds the real value of {name}: rename it, or --hide it"
            )
        memory, found = _Memory(self._settings, self.redactor, top), []
        stamps = {stamp: name for name, stamp in listing.items() if stamp[0] in "fl"}
        clean = memory.clean & stamps.keys()
        with self.progress.meter(f"searching {top} for keys") as count:
            for stamp in stamps.keys() - clean:
                count()
                path = os.path.join(top, stamps[stamp]).removesuffix("/")  # noqa: PTH118
                if (held := private.values_in(path, self.redactor)) and stamp[0] == "l":
                    raise WorkspaceError(
                        f"the link {path} holds the real value of {held[0]}: remove it, or --hide it"
                    )
                if held:
                    found += [name for name, each in listing.items() if each == stamp]
                elif trees.changed_at(stamp) < listed_at - CLOCK_TICK_NS:
                    clean.add(stamp)
        memory.keep(clean)
        return found

    async def history(self, host: OnHost, revisions: str | None) -> None:
        """In those revisions, or in every object that it has. Raises KeyInHistory if one holds a value."""
        if not self.redactor.has_values:
            return None
        if revisions is not None:
            objects = await host.git(
                "rev-list",
                "--objects",
                "--no-object-names",
                "--missing=allow-any",
                "--stdin",
                stdin=revisions,
            )
            return await self._objects(host, lines(objects))
        memory, found, objects_to_read = _Memory(self._settings, self.redactor, host.common), set[str](), []
        for store in object_stores(host.common / "objects"):
            listing = await trio.to_thread.run_sync(trees.listing, str(store))
            for name, stamp in listing.items():
                is_loose = len(name) in (41, 65) and name[2] == "/" and "_" not in name
                if stamp[0] in "fl" and (
                    is_loose or (name.endswith(".idx") and f"{name[:-4]}.pack" in listing)
                ):
                    found.add(name)
                    if name not in memory.clean:
                        objects_to_read += (
                            [name.replace("/", "")] if is_loose else await _objects_in(host, store / name)
                        )
        await self._objects(host, objects_to_read)
        memory.keep(found)

    async def _objects(self, host: OnHost, objects: list[str]) -> None:
        if not (held := await self._values_in(host, objects)):
            return
        while len(objects) > 1:
            half = objects[: len(objects) // 2]
            objects = half if await self._values_in(host, half) else objects[len(half) :]
        places = await host.attempt(
            "log", "--all", "--reflog", "-m", "--format=%h", "--name-only", f"--find-object={objects[0]}"
        )
        commit, _, path = (places or "").rpartition("\n\n")
        if commit:
            where = f"{path} of the commit {commit.split()[-1]}"
        elif await host.git("cat-file", "-t", objects[0]) == "commit":
            where = f"the commit {objects[0][:10]}"
        else:
            where = f"the object {objects[0][:10]}, which is staged or left over (`git gc --prune=now` removes those)"
        raise KeyInHistory(
            f"the history of {host} holds the real value of {held[0]}, in {where}. "
            "Replace that key, or share the files alone with --hide .git"
        )

    async def _values_in(self, host: OnHost, objects: list[str]) -> list[str]:
        async def look(data: bytes) -> None:
            count(len(data) / 1e6)
            finder.feed(data)

        finder = self.redactor.finder()
        with self.progress.meter(f"searching the history of {host} for keys", "MB") as count:
            if objects:
                await host.pipe(
                    ["cat-file", "--batch", "--buffer"], chunks_of("\n".join([*objects, ""]).encode()), look
                )
        finder.feed(b"", ends_message=True)
        return sorted(finder.secrets)


class _Memory:
    """Which of a place's contents were free of exactly these values."""

    def __init__(self, settings: Settings, redactor: Redactor, place: Path) -> None:
        self._path = settings.state_folder("searches") / names.digest(
            [str(place), redactor.fingerprint(os.fsencode(place))]
        )
        self.clean: set[str] = set()
        with suppress(OSError):
            self.clean = set(self._path.read_text().split("\n"))

    def keep(self, clean: set[str]) -> None:
        with suppress(DiskError, OSError):
            write_whole(self._path, "\n".join(clean).encode()) if clean - self.clean else self._path.touch()
            for old in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_SEARCHES]:
                old.unlink()


def object_stores(objects: Path, depth: int = 0) -> list[Path]:
    """A repository's own, and those that it borrows from."""
    borrowed = []
    with suppress(OSError):
        borrowed = os.fsdecode((objects / "info/alternates").read_bytes()).split("\n") if depth < 5 else []
    others = (private.real(objects / line) for line in borrowed if line and not line.startswith("#"))
    return [
        objects,
        *(store for other in others if other.is_dir() for store in object_stores(other, depth + 1)),
    ]


async def _objects_in(host: OnHost, index: Path) -> list[str]:
    """In the pack's own order, which is the quickest to read."""
    output = Capture(sys.maxsize)
    await host.pipe(["show-index"], chunks_of(index.read_bytes()), output)
    return [row[1] for row in sorted(map(str.split, lines(output.text)), key=lambda row: int(row[0]))]
