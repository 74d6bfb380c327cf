"""All the repositories of one workspace: how each gets in, and how they stay in step."""

import os
import posixpath
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePosixPath

import trio

from keyless.guest.container import Container
from keyless.host.files import read_record, write_record
from keyless.spec.command import Capture, chunks_of
from keyless.spec.errors import DiskError
from keyless.workspaces.git import configs, packs
from keyless.workspaces.git.exchange import Exchange, Pairing
from keyless.workspaces.git.inside import Inside
from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.seeding import seed
from keyless.workspaces.git.side import AUTOSTASHES, GitError, is_id, lines
from keyless.workspaces.git.subfolder import Subfolder
from keyless.workspaces.packing import Packer
from keyless.workspaces.search import KeyInHistory, Search
from keyless_policies.options import WORKSPACE

_MOST_COMMITS = 1000
_OPERATIONS_HEADS = (
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "ORIG_HEAD",
    "rebase-merge/orig-head",
    "rebase-apply/orig-head",
)
# A copy keeps each file's size and time, and nothing else that git remembers of it.
_IN_A_COPY = {"core.checkstat": "minimal", "core.trustctime": "false"}


class Repositories:
    def __init__(self, file: Path | None, warn: Callable[[str], None]) -> None:
        """They are remembered in the file."""
        self.pairings = (file and read_record(file, list[Pairing])) or []
        self._file = file
        self._warn = warn
        self._label = os.urandom(3).hex()
        self._stamps: dict[tuple[str, str], object] = {}
        self._seeded: dict[str, object] = {}  # the host's stamps, as each was seeded
        self._pristine: dict[tuple[str, str], object] = {}
        self._hosts: dict[tuple[str, str], OnHost | None] = {}
        self._turn = trio.Lock()

    def find(self, folder: Path, git_dir: str) -> Pairing | None:
        return next(
            (each for each in self.pairings if (each.folder, each.git_dir) == (str(folder), git_dir)), None
        )

    def save(self) -> None:
        """An outdated record makes us keep both sides' versions, and so loses nothing."""
        with suppress(DiskError):
            if self._file and (self.pairings or self._file.exists()):
                write_record(self._file, list(map(asdict, self.pairings)))

    async def seed(
        self,
        host: OnHost,
        pairing: Pairing,
        private: Path,
        withheld: Collection[str],
        search: Search,
        *,
        is_bare: bool = False,
    ) -> None:
        """Fills a new folder of ours. It has objects of its own, unless the sandbox can read the host's."""
        self._seeded[pairing.git_dir] = await host.files()
        pairing.label, state = self._label, await host.state()
        own = {"core.bare": str(is_bare).lower(), "core.logallrefupdates": "true"}
        await seed(
            host,
            state,
            private,
            own | ({} if pairing.kind == "mount" else _IN_A_COPY),
            withheld,
            search.redactor,
            self._warn,
        )
        if not pairing.borrows:
            tips = filter(None, {*state.refs.values(), state.checkout.commit, state.checkout.staged})
            heads = host.commits_in((*_OPERATIONS_HEADS, *AUTOSTASHES))
            asked = packs.revisions([*tips, *await host.has(heads)], [])
            await search.history(host, asked if pairing.below else None)
            # It writes beside the repository's own packs, and only then moves the result.
            env = {
                "GIT_OBJECT_DIRECTORY": str(private / "objects"),
                "GIT_ALTERNATE_OBJECT_DIRECTORIES": str(host.common / "objects"),
            }
            with search.progress.meter(f"packing the history of {host}"):
                await host.pipe(
                    [*packs.PACKING, str(private / "objects/pack/pack")],
                    chunks_of(asked.encode()),
                    Capture(0),
                    env,
                )
        pairing.refs, pairing.checkout, pairing.from_host = dict(state.refs), state.checkout, dict(state.refs)
        pairing.before = list(filter(None, {*state.refs.values(), state.checkout.commit}))
        self.pairings = [*(each for each in self.pairings if each.git_dir != pairing.git_dir), pairing]

    async def copy_in(
        self, container: Container, host: OnHost, pairing: Pairing, withheld: Collection[str], search: Search
    ) -> None:
        async with self._turn:
            if "HEAD" in await _files_of(inside := Inside(container, pairing.git_dir)):
                known = self.find(Path(pairing.folder), pairing.git_dir) or self._added(pairing)
                exchange = await self._exchange(known, inside)
                await exchange.bring_in(partial(search.history, exchange.host), with_files=True)
            else:
                with tempfile.TemporaryDirectory(prefix="keyless-") as folder:
                    await self.seed(host, pairing, Path(folder), withheld, search)
                    await container.guest.put_tree(
                        pairing.git_dir, Packer(search.redactor).pack(Path(folder), "")
                    )
                if not pairing.below and (store := host.common / "lfs/objects").is_dir():
                    await container.guest.put_tree(
                        f"{pairing.git_dir}/lfs/objects", Packer(search.redactor).pack(store, "")
                    )
            self.save()

    async def copy_out(self, container: Container, folder: Path, git_dir: str) -> None:
        """For once the folder's files have been copied."""
        async with self._turn:
            inside = Inside(container, git_dir)
            if (await container.guest.status(git_dir)).is_folder:
                found = git_dir if "HEAD" in await inside.files() else None
            else:
                found = await inside.attempt("rev-parse", "--absolute-git-dir")
            if not found or Path(os.path.realpath(folder)) != folder or not folder.is_dir():
                return self._warn(
                    f"left out {folder / '.git'}: it is not a repository, or its folder is not one here"
                )
            inside.git_dir = found
            pairing = self.find(folder, git_dir) or self._added(Pairing(str(folder), git_dir, "once"))
            try:
                await (await self._exchange(pairing, inside)).bring_out(with_files=True, is_last=True)
            finally:
                self.save()
                await inside.give_back()

    def protect(self, paths: Iterable[Path]) -> None:
        """The sandbox lacks these files, so no commit of its own may take their place."""
        names = list(map(str, paths))
        for pairing in self.pairings:
            within = (
                name.removeprefix(start) for name in names if name.startswith(start := f"{pairing.folder}/")
            )
            pairing.withheld = sorted({*pairing.withheld, *(name for name in within if "\n" not in name)})
        self.save()

    def forget_mounts(self) -> None:
        """At each start, before its own are laid."""
        for pairing in (each for each in self.pairings if each.kind == "mount"):
            pairing.kind, pairing.returns = "once", False

    async def start(self, container: Container, copy_out: Path | None) -> None:
        """For a sandbox in which nothing has run."""
        for pairing in self.pairings:
            key = pairing.folder, pairing.git_dir
            pairing.before, pairing.made = list({*pairing.before, *pairing.refs.values()}), []
            if pairing.kind == "copy":
                place = posixpath.relpath(pairing.git_dir, WORKSPACE)
                pairing.returns = bool(copy_out and Path(pairing.folder, ".git") == copy_out / place)
            if pairing.git_dir in self._seeded:
                theirs = self._pristine[key] = await _files_of(Inside(container, pairing.git_dir))
                self._stamps[key] = theirs, self._seeded[pairing.git_dir]
        self.save()

    async def keep_in_step(self, container: Container, search: Search) -> None:
        """Raises WorkspaceError if a real value has come within the sandbox's reach."""
        async with self._turn:
            for pairing in self.pairings:
                # It may be busy, or have no git. The end of the run tells of what lasts.
                with suppress(GitError):
                    if pairing.kind != "once":
                        await self._step(pairing, Inside(container, pairing.git_dir), search)

    async def finish_mounts(self, container: Container, moved: Mapping[str, str]) -> None:
        """`moved` has the new place of each folder that the sandbox renamed."""
        async with self._turn:
            for pairing in (each for each in self.pairings if each.kind == "mount" and each.returns):
                theirs = await _files_of(inside := Inside(container, pairing.git_dir))
                if theirs == self._pristine.get((pairing.folder, pairing.git_dir)):
                    continue
                if "HEAD" not in theirs and not container.is_reader:
                    raise GitError(f"{inside} is gone")
                if new := moved.get(pairing.folder):
                    pairing.folder, pairing.host_git_dir = new, ""
                if "HEAD" not in theirs or not Path(pairing.folder).exists():
                    self._warn(
                        f"the repository in {pairing.folder} is gone on one side, so no more commits came back"
                    )
                    continue
                try:
                    await self._find_submodules(
                        pairing, exchange := await self._exchange(pairing, inside), theirs
                    )
                    await exchange.bring_out(with_files=True, is_last=True)
                finally:
                    self.save()
                    await inside.give_back()

    async def commits(self, container: Container) -> list[str]:
        """Those that the sandbox has made."""
        pairings = [each for each in self.pairings if each.kind != "once"]
        for pairing in pairings:
            inside = Inside(container, pairing.git_dir)
            if await _files_of(inside) != self._pristine.get((pairing.folder, pairing.git_dir)):
                await _note_commits(pairing, inside)
        return [line for each in pairings for line in each.made][:_MOST_COMMITS]

    async def _step(self, pairing: Pairing, inside: Inside, search: Search) -> None:
        is_mount, key = pairing.kind == "mount", (pairing.folder, pairing.git_dir)
        if not ((theirs := await _files_of(inside)) and (is_mount or await self._host_of(pairing))):
            return
        exchange = await self._exchange(pairing, inside)
        if (stamps := (theirs, await exchange.host.files())) == self._stamps.get(key):
            return
        if pairing.borrows:
            await search.history(exchange.host, None)
        self._stamps[key] = stamps
        try:
            await _note_commits(pairing, inside)
            if pairing.returns:
                await self._find_submodules(pairing, exchange, theirs)
                await exchange.bring_out(with_files=is_mount, is_last=False)
            await exchange.bring_in(
                None if pairing.borrows else partial(search.history, exchange.host), with_files=is_mount
            )
        except KeyInHistory as error:
            exchange.tell(f"its new commits stay out of the sandbox, as {error}")
        finally:
            self.save()

    async def _host_of(self, pairing: Pairing) -> OnHost | None:
        key = pairing.folder, pairing.git_dir
        if not ((host := self._hosts.get(key)) and (host.git_dir / "HEAD").exists()):
            host = self._hosts[key] = await _open_host(pairing)
        return host

    def _added(self, pairing: Pairing) -> Pairing:
        pairing.label = self._label
        self.pairings.append(pairing)
        return pairing

    async def _exchange(self, pairing: Pairing, inside: Inside) -> Exchange:
        folder, most = Path(pairing.folder), inside.container.disk_budget or sys.maxsize
        if not (host := await self._host_of(pairing)):
            if pairing.below or os.path.lexists(git_dir := Path(pairing.host_git_dir or folder / ".git")):
                raise GitError(f"{folder} is no longer a repository that git can open")
            host = await _create(git_dir, folder, inside)
            pairing.refs, pairing.kept, pairing.checkout = {}, {}, (await host.state()).checkout
        elif not (
            pairing.refs or pairing.checkout
        ):  # another clone of what went in agrees where it is the same
            ours = await host.state()
            for other in (each for each in self.pairings if each.git_dir == pairing.git_dir):
                pairing.refs |= {
                    ref: found for ref, found in other.refs.items() if ours.refs.get(ref) == found
                }
                pairing.checkout = other.checkout if other.checkout == ours.checkout else pairing.checkout
            pairing.from_host = dict(pairing.refs)
        return Exchange(pairing, host, inside, self._warn, most)

    async def _find_submodules(self, parent: Pairing, exchange: Exchange, files: Collection[str]) -> None:
        """Those that the sandbox has set up. Their files are on the host already, and would break git there."""
        for name in files if parent.kind == "mount" and not parent.below else ():
            if not (
                module := re.fullmatch(r"(modules(?:/(?!modules/|refs/|worktrees/)\w[\w.@+-]*)+)/HEAD", name)
            ):
                continue
            git_dir, host_git_dir = f"{parent.git_dir}/{module[1]}", exchange.host.git_dir / module[1]
            tree = re.search(
                rb"worktree = ((?:\.\./)+)(.+)",
                await replace(exchange.inside, git_dir=git_dir).read("config"),
            )
            relative = os.fsdecode(tree[2]).removeprefix(f"{parent.shared_at[1:]}/") if tree else ".."
            folder = Path(parent.folder, relative)
            is_within = (
                Path(os.path.realpath(folder)) == folder
                and folder.is_relative_to(parent.folder)
                and (folder / ".git").is_file()
            )
            is_nested = any(
                (each / "HEAD").exists()
                for each in host_git_dir.parents
                if each.is_relative_to(exchange.host.git_dir / "modules")
            )
            if is_within and not is_nested and not any(each.folder == str(folder) for each in self.pairings):
                place = f"{parent.shared_at}/{relative}"
                self._added(
                    Pairing(
                        str(folder),
                        git_dir,
                        "mount",
                        returns=True,
                        host_git_dir=str(host_git_dir),
                        shared_at=place,
                    )
                )


async def _note_commits(pairing: Pairing, inside: Inside) -> None:
    words = [
        "log",
        f"-{_MOST_COMMITS}",
        "--format=%h %s",
        "--ignore-missing",
        "--branches",
        "HEAD",
        "--stdin",
        "--",
    ]
    found = lines(await inside.attempt(*words, stdin=packs.revisions([], pairing.before)) or "")
    pairing.made = list(dict.fromkeys([*(line[:200] for line in found), *pairing.made]))[:_MOST_COMMITS]


async def _open_host(pairing: Pairing) -> OnHost | None:
    folder = Path(pairing.folder)
    top = folder.parents[len(PurePosixPath(pairing.below).parts) - 1] if pairing.below else folder
    git_dir = Path(pairing.host_git_dir or top / ".git")
    host = await OnHost.at(git_dir, None if git_dir == folder else top) if top.is_dir() else None
    return (
        Subfolder(host.git_dir, host.common, top, pairing.below, pairing.seen_as)
        if host and pairing.below
        else host
    )


async def _files_of(inside: Inside) -> dict[str, str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return await inside.files()
    return {}


async def _create(git_dir: Path, folder: Path, inside: Inside) -> OnHost:
    state = await inside.state()
    host = OnHost(git_dir, git_dir, folder)
    is_long = any(len(each) == 64 for each in state.refs.values())
    git_dir.parent.mkdir(parents=True, exist_ok=True)
    await host.git(f"--work-tree={folder}", "init", "-q", *["--object-format=sha256"] * is_long)
    if git_dir != folder / ".git":
        await host.git("config", "core.worktree", os.path.relpath(folder, git_dir))
    with (git_dir / "config").open("a") as config:
        text = (await inside.read("config")).decode(errors="replace")
        config.writelines(f"{line}\n" for line in configs.harmless_lines(text, ("remote", "branch")))
    if shallow := list(filter(is_id, (await inside.read("shallow")).decode(errors="replace").split())):
        (git_dir / "shallow").write_text("".join(f"{each}\n" for each in shallow))
    return host
