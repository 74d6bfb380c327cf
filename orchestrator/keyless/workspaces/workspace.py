"""What one sandbox shares with the host, and what is remembered of it so that any process can bring the work home."""

import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import trio

from keyless.host import runs
from keyless.host.files import read_record, write_record
from keyless.host.progress import Progress
from keyless.spec.errors import DiskError
from keyless.spec.settings import Settings
from keyless.workspaces import acceptance
from keyless.workspaces.changes import Changes
from keyless.workspaces.covers import Share
from keyless.workspaces.git.repositories import Repositories
from keyless.workspaces.manifest import Baseline, Manifest
from keyless.workspaces.unpacking import Unpacker


@dataclass
class Run:
    """It is on disk from before a sandbox can write until its mounts have been looked over."""

    id: str = ""
    closed: list[str] = field(default_factory=list)  # keyless's own files
    disk_budget: int = 0
    shares: list[Share] = field(default_factory=list)
    mounts: list[tuple[str, str, bool]] = field(
        default_factory=list
    )  # all of them: source, target, read-only


@dataclass
class Workspace:
    store: Path | None  # its folder in the state folder
    settings: Settings
    progress: Progress
    run: Run = field(default_factory=Run)
    has_volume: bool = True
    changes: Changes = field(default_factory=Changes)

    @cached_property
    def repositories(self) -> Repositories:
        return Repositories(self.store and self.store / "git.json", self.note)

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.load(self.store / "manifest.json") if self.store and self.has_volume else Manifest()

    @property
    def closed(self) -> list[Path]:
        return list(map(Path, self.run.closed))

    def note(self, text: str) -> None:
        """Said now, and kept for `keyless diff`."""
        self.changes.notes.append(text)
        self.progress.warn(text)

    def unpacker(self, folder: Path, baseline: Baseline, sources: Collection[Path] = ()) -> Unpacker:
        return Unpacker(
            folder,
            self.run.disk_budget + self.manifest.sent_bytes if self.run.disk_budget else sys.maxsize,
            self.closed,
            baseline,
            {*map(str, sources), *self.manifest.redacted},
            before_writing=lambda path: acceptance.expose(self.settings, [path]),
            keeps_in=runs.replaced_files(self.settings, self.run.id),
            takes_git=False,
        )

    async def save_manifest(self, *, must_be_current: bool = True, consolation: str = "") -> None:
        try:
            if self.store and self.has_volume:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(
                        self.manifest.save, self.store / "manifest.json", must_be_current
                    )
        except DiskError as error:
            self.progress.warn(f"{error}{consolation}")

    def save_changes(self) -> None:
        """It adds to what another process has saved."""
        path, changes = runs.changes_file(self.settings, self.run.id), self.changes
        earlier = read_record(path, Changes) or Changes()
        changes.files, changes.commits = changes.files or earlier.files, changes.commits or earlier.commits
        changes.notes = list(dict.fromkeys([*earlier.notes, *changes.notes]))
        with suppress(DiskError):
            write_record(path, vars(changes))
