"""Keeps a plain run's conversations for `--resume`.

They are stored as the guest sends them, and go back to a guest. The host never unpacks one.
"""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from keyless.backends import names
from keyless.guest.client import Guest
from keyless.host.files import writing
from keyless.spec.agent import Agent
from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import FileError, WorkspaceError
from keyless.spec.furniture import HOME
from keyless.spec.settings import Settings
from keyless_policies.errors import KeylessError
from keyless_policies.options import WORKSPACE

_KEPT_RUNS = 5
_MOST_BYTES = 1024**3
_SAVE_SECONDS = 20


class Conversations:
    def __init__(self, agent: Agent, settings: Settings, guest: Guest, run_id: str) -> None:
        mounted = next((each.source for each in settings.mount if each.target == WORKSPACE), None)
        self.project = os.path.realpath(mounted or settings.copy_in or Path.cwd())
        self._folder = settings.state_dir / "conversations" / names.digest([agent.name, self.project])
        self._places = agent.conversations
        self._pattern = agent.transcripts
        self._guest = guest
        self._run_id = run_id
        self._saved: dict[str, str] = {}

    async def last(self) -> str | None:
        """The name of the newest transcript in the sandbox, less its ending."""
        return self._newest(await self._listing())

    async def restore(self) -> None:
        """Those of the project's last run that had any, unless the sandbox has its own."""
        if await self.last() is not None:
            return
        for path in self._stored()[-1:]:
            with path.open("rb") as file:
                await self._guest.put_tree(HOME, iter(partial(file.read, CHUNK_BYTES), b""))
        self._saved = await self._listing()

    async def keep_saving(self) -> None:
        """So that a sandbox that is lost takes only the last moments with it."""
        while True:
            await trio.sleep(_SAVE_SECONDS)
            with suppress(KeylessError):
                await self.save()

    async def save(self) -> None:
        """Raises KeylessError."""
        listing = await self._listing()
        if listing != self._saved and self._newest(listing) is not None:
            await self._guest.get_files(HOME, list(listing), self._store)
            self._saved = listing
            for old in self._stored()[:-_KEPT_RUNS]:
                old.unlink(missing_ok=True)

    def _newest(self, listing: dict[str, str]) -> str | None:
        found = [
            name for name, stamp in listing.items() if stamp[0] == "f" and Path(name).match(self._pattern)
        ]
        return (
            Path(max(found, key=lambda name: listing[name].rpartition(" ")[2].zfill(24))).stem
            if found
            else None
        )

    def _store(self, pieces: Iterator[bytes]) -> None:
        draft = self._folder / f".{self._run_id}"
        try:
            with writing(self._folder):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with draft.open("wb") as file:
                    for piece in pieces:
                        if file.tell() + file.write(piece) > _MOST_BYTES:
                            raise WorkspaceError("the conversations come to over 1 GiB")
                draft.replace(self._folder / self._run_id)
        finally:
            with suppress(OSError):
                draft.unlink(missing_ok=True)

    def _stored(self) -> list[Path]:
        return sorted(self._folder.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)

    async def _listing(self) -> dict[str, str]:
        """By path from the home folder, each after the folders that hold it."""
        found = dict[str, str]()
        for place in self._places:
            with suppress(FileError):
                listing = await self._guest.list_tree(f"{HOME}/{place}")
                found |= {str(each): "d" for each in reversed(Path(place).parents[:-1])}
                found |= {
                    posixpath.normpath(f"{place}/{name}"): stamp
                    for name, stamp in listing.items()
                    if stamp[0] in "fd"
                }
        return found
