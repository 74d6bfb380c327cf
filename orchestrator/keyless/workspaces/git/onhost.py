"""A repository of the user's."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import trio

from keyless.guest.program import trees
from keyless.spec.command import Capture, Sink, chunks_of
from keyless.spec.errors import WorkspaceError
from keyless.workspaces import masks
from keyless.workspaces.git.side import FLAGS, OPERATIONS, UNWATCHED, VARIABLES, Side, is_id, lines
from keyless_gateway import ungrouped

_PASSED_ON = (
    "PATH",
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
)
_NO_PROGRAMS = (".name", ".url", ".description", ".template", ".ignorerevsfile", ".excludesfile")


@dataclass
class OnHost(Side):
    git_dir: Path
    common: Path  # the same, unless it is a linked worktree's
    top: Path | None = None  # of its files, if those are shared

    def __str__(self) -> str:
        return str(self.top or self.git_dir)

    @classmethod
    async def at(cls, git_dir: Path, top: Path | None = None) -> Self | None:
        """None if git does not take it for a repository. `git_dir` may be a file that names one."""
        found = await cls(git_dir, git_dir).attempt("rev-parse", "--absolute-git-dir", "--git-common-dir")
        own, common = lines(found) if found else ("", "")
        return cls(Path(own), Path(os.path.realpath(common)), top) if found else None

    async def run(
        self, words: Iterable[str], stdin: AsyncIterable[bytes], stdout: Sink, env: Mapping[str, str]
    ) -> str | None:
        async def feed() -> None:
            assert process.stdin
            with suppress(trio.BrokenResourceError):
                async with process.stdin:
                    async for data in stdin:
                        await process.stdin.send_all(data)

        async def pass_on(stream: trio.abc.ReceiveStream | None, sink: Sink) -> None:
            assert stream
            async with stream:
                while data := await stream.receive_some(1024**2):
                    await sink(bytes(data))

        own, complaint = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}, Capture(1000)
        argv = ["git", f"--git-dir={self.git_dir}", *FLAGS, *words]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:
            # Apart from our terminal, whose Ctrl-C is for the sandbox.
            process = await trio.lowlevel.open_process(  # type: ignore[call-overload]
                argv, env={**own, **VARIABLES, **env}, cwd=self.top or "/", start_new_session=True, **pipes
            )
        except OSError as error:
            raise WorkspaceError(
                f"sharing {self} takes git ({error.strerror}): install it, or pass --hide .git"
            ) from None
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(feed)
                    nursery.start_soon(pass_on, process.stderr, complaint)
                    await pass_on(process.stdout, stdout)
            return complaint.text if await process.wait() else None
        finally:
            process.terminate()  # on which git takes its locks away
            with trio.CancelScope(shield=True):
                await process.wait()

    async def files(self) -> dict[str, str]:
        skipped = {*UNWATCHED, "modules", "worktrees", "keyless", "rr-cache"}
        own = trees.listing(str(self.git_dir), trees.pruning(skipped))
        shared = (
            trees.listing(str(self.common), trees.pruning(skipped)) if self.common != self.git_dir else {}
        )
        return own | {f"../{name}": stamp for name, stamp in shared.items()}

    @asynccontextmanager
    async def index_copy(self) -> AsyncIterator[str]:
        with tempfile.TemporaryDirectory(prefix="keyless-") as folder:
            with suppress(FileNotFoundError):
                shutil.copy2(self.git_dir / "index", folder)
            yield f"{folder}/index"

    async def settings(self) -> list[tuple[str, str]]:
        """Of every scope, in order."""
        entries = (await self.git("config", "-z", "--list", "--show-scope")).split("\0")
        pairs = zip(entries[::2], entries[1::2], strict=False)
        return [
            (key, value if mark else "true")
            for scope, entry in pairs
            if scope != "command"
            for key, mark, value in [entry.partition("\n")]
        ]

    async def what_it_runs(self) -> set[Path]:
        """The files and folders that its settings and hooks lead git to run or obey."""
        top, found = self.top or self.git_dir, set[Path]()
        settings = await self.settings()
        for key, value in settings:
            if key == "core.hookspath":
                hooks = top / os.path.expanduser(value)  # noqa: PTH111 - Path's raises for an unknown user
                found.add(hooks.parent if hooks.name == "_" else hooks)  # husky's run those beside them
            elif key.startswith(("include.", "includeif.")):
                found.add(self.common / value)
            elif not key.endswith(_NO_PROGRAMS):
                paths = (
                    top / word for word in re.findall(r"[^\s!'\";|&()]+", value) if "/" in word or "." in word
                )
                found |= set(filter(os.path.isfile, paths))
        for hooks in (self.common / "hooks", *found):
            found |= {each for each in (hooks, *hooks.glob("*")) if each.is_symlink()}
        return {Path(os.path.realpath(path)) for path in found}

    def commits_in(self, names: Iterable[str]) -> set[str]:
        """Those that these files name."""
        paths = filter(Path.is_file, (self.git_dir / name for name in names))
        return {word for path in paths for word in path.read_text(errors="replace").split() if is_id(word)}

    def forget_operation(self) -> None:
        for name in (*OPERATIONS, "MERGE_AUTOSTASH", "MERGE_MSG", "MERGE_MODE", "REBASE_HEAD", "sequencer"):
            shutil.rmtree(path) if (path := self.git_dir / name).is_dir() else path.unlink(missing_ok=True)

    def give_back(self) -> None:
        """What we wrote as root would be closed to the repository's owner. It blocks."""
        owner = (self.top or self.common).stat()
        for folder, _, names in self.common.walk() if owner.st_uid and not os.getuid() else ():
            for path in (folder, *(folder / name for name in names)):
                with suppress(OSError):
                    if not path.lstat().st_uid:
                        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)

    async def accepts(self, ref: str, new: str | None) -> bool:
        return True

    async def real(self, commit: str) -> str:
        """The commit that stands for one of the sandbox's."""
        return commit


async def run_by_git(folders: Iterable[Path]) -> set[Path]:
    """What the repositories in these folders would run, whether or not they are shared."""
    found = set[Path]()
    for folder in folders if shutil.which("git") else ():
        if (
            os.path.lexists(folder / ".git")
            and folder.resolve() == folder
            and (host := await OnHost.at(folder / ".git", folder))
        ):
            found |= await host.what_it_runs() - {folder}
    return found


async def staged_version(path: Path, known: Iterable[OnHost | None] = ()) -> bytes:
    """Nothing, if it has none. `known` are repositories that may hold it."""
    output = Capture(masks.MOST_BYTES)
    holders = [host for host in known if host and host.top and path.is_relative_to(host.top)] or [
        host
        for top in path.parents
        if (top / ".git").exists()
        and top.stat().st_uid == path.stat().st_uid
        and (host := await OnHost.at(top / ".git", top))
    ]
    for host in sorted(holders, key=lambda host: len(str(host.top)))[-1:]:
        await host.run(
            ["cat-file", "blob", f":0:{path.relative_to(host.top or '')}"], chunks_of(b""), output, {}
        )
    return bytes(output.data)
