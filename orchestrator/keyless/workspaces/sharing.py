"""A sandbox's mounts, from the first look at them until what it did there is safe and known."""

import os
import posixpath
import shutil
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import trio

from keyless.guest.client import Guest
from keyless.guest.container import Container
from keyless.guest.program import trees
from keyless.host.files import read_record, write_record, writing
from keyless.spec.errors import ExecError, SandboxLost, WorkspaceError
from keyless.workspaces import private
from keyless.workspaces.covers import Covers
from keyless.workspaces.git.side import GitError
from keyless.workspaces.manifest import Baseline
from keyless.workspaces.masks import Masker
from keyless.workspaces.mounts import Mounts, refusal
from keyless.workspaces.search import Search
from keyless.workspaces.survey import Survey, note_made_inside
from keyless.workspaces.watching import Watcher
from keyless.workspaces.workspace import Run, Workspace
from keyless_policies.options import WORKSPACE, Mount

RUN_FILE = "run.json"

_STEP_SECONDS = 1.5
_COVER_SECONDS = 0.2


@dataclass
class Sharing:
    workspace: Workspace
    _watchers: list[Watcher] = field(default_factory=list)
    _listings: list[Mapping[str, str]] = field(default_factory=list)
    turn: trio.Lock = field(default_factory=trio.Lock)

    @classmethod
    def left_in(cls, workspace: Workspace) -> "Sharing | None":
        """That of a run whose owner could not finish it."""
        if not (workspace.store and (run := read_record(workspace.store / RUN_FILE, Run))):
            return None
        workspace.run, sharing = run, cls(workspace)
        sharing._watchers = [Watcher(share, workspace.note) for share in run.shares]
        for number in range(len(run.shares)):
            with suppress(OSError):
                words = os.fsdecode((workspace.store / f"listing-{number}").read_bytes()).split("\0")
                sharing._listings.append(dict(zip(words[::2], words[1::2], strict=False)))
        return sharing

    async def lay(self, mounts: Mounts, search: Search, masker: Masker, *, is_covered: bool) -> list[Mount]:
        """Returns all that is to be mounted."""
        workspace = self.workspace
        workspace.run.mounts = [(str(each.source), each.target, each.read_only) for each in mounts.all]
        if not (workspace.store and mounts.all and is_covered):
            return mounts.all
        shutil.rmtree(workspace.store / "covers", ignore_errors=True)
        covers = Covers(workspace.store, mounts.user, workspace.repositories, search)
        laid = {mount.target: mount for mount in mounts.own_code()}
        for mount in sorted(mounts.all, key=lambda mount: len(mount.target)):
            survey = await Survey.of(
                mount.source,
                mount.target,
                workspace.settings,
                (),
                workspace.progress,
                may_be_part=mount.target == WORKSPACE and os.access(mount.source, os.W_OK),
            )
            for name in (name for name, stamp in survey.listing.items() if stamp[0] == "s"):
                raise refusal(
                    mount, f"{survey.path(name)} is a socket, which would be a way out. Pass --hide {name}"
                )
            await survey.mask(search.redactor, masker)
            covers.mounts = {}
            workspace.run.shares.append(share := await covers.lay(mount, survey))
            laid = {
                target: each
                for target, each in laid.items()
                if each.source.is_relative_to(mount.source)
                or not PurePosixPath(target).is_relative_to(mount.target)
            }
            laid |= {mount.target: mount, **covers.mounts}
            self._watchers.append(Watcher(share, workspace.note))
            self._listings.append(survey.listing)
            for note in survey.notes:
                workspace.progress.warn(note)
        workspace.run.mounts = [(str(each.source), each.target, each.read_only) for each in laid.values()]
        return list(laid.values())

    def announce(self, stack: AsyncExitStack) -> None:
        """Call this before the sandbox can write. The stack outlasts it."""
        for watcher in self._watchers:
            stack.enter_context(watcher.holding())
        if store := self.workspace.store:
            for number, listing in enumerate(self._listings):
                with writing(store):
                    (store / f"listing-{number}").write_bytes(
                        os.fsencode("\0".join(map("\0".join, listing.items())))
                    )
            self.workspace.repositories.save()
            write_record(store / RUN_FILE, asdict(self.workspace.run))

    async def verify(self, guest: Guest) -> None:
        """Another sandbox could have swapped a covered path for a link, which the engine would follow."""
        for source, target, _ in self.workspace.run.mounts:
            found, is_a_users = (
                await guest.status(target),
                any(each.target == target for each in self.workspace.run.shares),
            )
            if found.inode != os.lstat(source).st_ino or not (
                is_a_users or found.path.endswith(self._tail(target))
            ):
                raise WorkspaceError("a mounted folder changed while the sandbox started: try again")

    async def watch_covers(self, container: Container) -> None:
        while any(share.secret for share in self.workspace.run.shares):
            for path in filter(None, (watcher.uncovered() for watcher in self._watchers)):
                why = f"the sandbox was stopped, because {path} was replaced on the host, which uncovers it"
                return await container.stop(f"{why}. Start it again, and the new one is covered")
            await trio.sleep(_COVER_SECONDS)

    async def keep_in_step(self, container: Container, search: Search) -> None:
        seconds = 0.0
        while (self._watchers or self.workspace.repositories.pairings) and not container.gone.is_set():
            await trio.sleep(max(_STEP_SECONDS, 5 * seconds))
            began = trio.current_time()
            await self.step(container, search)
            seconds = min(trio.current_time() - began, 2)

    async def step(self, container: Container, search: Search, *, is_thorough: bool = False) -> None:
        async with self.turn:
            try:
                # The end of the run tells of whatever lasts.
                with suppress(OSError, GitError, ExecError, SandboxLost):
                    await self.sweep(is_last=False, is_thorough=is_thorough)
                    await trio.to_thread.run_sync(self._refuse_new_keys, search)
                    await self.workspace.repositories.keep_in_step(container, search)
            except WorkspaceError as error:
                await container.stop(f"the sandbox was stopped, because {error}")

    async def sweep(self, *, is_last: bool, is_thorough: bool = True) -> None:
        for watcher in self._watchers:
            await trio.to_thread.run_sync(
                partial(watcher.sweep, self._git_dirs(), is_last=is_last, is_thorough=is_thorough)
            )

    async def finish(self, container: Container) -> None:
        """For once nothing runs in the sandbox. If this raises, it can be called again."""
        workspace = self.workspace
        moved = {
            str(Path(each.share.source, old)): str(Path(each.share.source, new))
            for each in self._watchers
            for old, new in each.moved.items()
        }
        await workspace.repositories.finish_mounts(container, moved)
        for watcher in self._watchers:
            watcher.check_pointers(self._git_dirs(), is_last=True)
        for share in (each.share for each in self._watchers if not each.share.read_only):
            for name, copy in share.copies.items():
                changed = [
                    each
                    for each, stamp in trees.listing(copy).items()
                    if share.stamps[name].get(each) != stamp and stamp[0] in "fl"
                ]
                unpacker = workspace.unpacker((path := Path(share.source, name)).parent, Baseline())
                unpacker.guarded, unpacker.with_values = (
                    {path},
                    {str(path)} if name in share.secret else set(),
                )
                if changed and path.parent.resolve() == path.parent:
                    await unpacker.take(
                        container.guest, posixpath.join(share.target, name).rstrip("/"), changed, (path.name,)
                    )
                for note in unpacker.notes:
                    workspace.note(note)

    async def collect_changes(self, container: Container) -> None:
        """In mounts, as of the last sweep. There, the host's own meanwhile cannot be told from the sandbox's."""
        workspace = self.workspace
        workspace.changes.files = {}
        for watcher, before in zip(self._watchers, self._listings, strict=False):
            if after := watcher.listing:
                share = watcher.share
                covered = {name for name in before.keys() - after.keys() if share.is_covered(name)}
                workspace.changes.add(
                    "" if share.target == WORKSPACE else f"{share.target}/", before, after, covered
                )
        if workspace.manifest.stamps and WORKSPACE not in (share.target for share in workspace.run.shares):
            absent = [posixpath.relpath(each, WORKSPACE) for each in workspace.manifest.absent]
            workspace.changes.add(
                "", workspace.manifest.stamps, await container.guest.list_tree(WORKSPACE, [".git"], absent)
            )
        workspace.changes.commits = await workspace.repositories.commits(container)

    def conclude(self, others: list[Run]) -> None:
        """`others` are the runs that may share these folders still."""
        in_use = {
            Path(share.source, name) for run in others for share in run.shares for name in share.covered
        }
        for watcher, before in zip(self._watchers, self._listings, strict=False):
            top = Path(watcher.share.source)
            made = [
                name
                for name, stamp in watcher.listing.items()
                if name.endswith("/pyvenv.cfg") and name not in before
            ]
            note_made_inside(self.workspace.settings, top, [watcher.listing[name] for name in made])
            for name in reversed(watcher.share.made):
                with suppress(OSError):
                    if top / name not in in_use and (top / name).resolve() == top / name:
                        (top / name).rmdir()
        if self.workspace.store:
            (self.workspace.store / RUN_FILE).unlink(missing_ok=True)

    def _refuse_new_keys(self, search: Search) -> None:
        for path in (path for watcher in self._watchers for path in watcher.new_credential_files()):
            for name in private.values_in(path, search.redactor):
                raise WorkspaceError(
                    f"{path} is new and holds the real value of {name}, which it may have read. "
                    "Start it again, and the file is covered"
                )

    def _git_dirs(self) -> dict[str, str]:
        return {each.folder: each.host_git_dir for each in self.workspace.repositories.pairings}

    def _tail(self, target: str) -> str:
        """What of a cover's path lies within a mounted folder. The image's own links may lead to that folder."""
        holders = [each.target for each in self.workspace.run.shares if target.startswith(f"{each.target}/")]
        return target.removeprefix(max(holders, key=len)) if holders else ""
