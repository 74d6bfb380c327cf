"""A repository on the host or in a sandbox, as far as the two are alike."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from itertools import pairwise

from keyless.spec.command import Capture, Sink, chunks_of
from keyless.spec.errors import WorkspaceError

BRANCHES, TAGS, REMOTES = "refs/heads/", "refs/tags/", "refs/remotes/"
SCRATCH_INDEX = "keyless-index"
UNWATCHED = ("objects", "lfs", "logs", "hooks")
# By the file that shows each.
OPERATIONS = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase",
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
}
AUTOSTASHES = ("rebase-merge/autostash", "rebase-apply/autostash", "MERGE_AUTOSTASH")
# With these, git's plumbing starts no other program, and fetches nothing.
FLAGS = ("-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "-c", "log.showSignature=false")
VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "LC_ALL": "C",
    **{f"GIT_{who}_{what}": "keyless" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}

_OUTPUT_BYTES = 256 * 1024**2


class GitError(WorkspaceError):
    pass


@dataclass(frozen=True)
class Checkout:
    branch: str  # empty if HEAD is detached
    commit: str | None
    staged: str | None  # the index as a tree, unless it has conflicts
    operation: str = ""  # that it is in the middle of

    @property
    def position(self) -> object:
        return replace(self, staged=None)


@dataclass
class State:
    refs: dict[str, str]
    checkout: Checkout
    occupied: set[str] = field(default_factory=set)  # the branches that are checked out, in any worktree


class Side(ABC):
    @abstractmethod
    async def run(
        self, words: Iterable[str], stdin: AsyncIterable[bytes], stdout: Sink, env: Mapping[str, str]
    ) -> str | None:
        """Its complaint, if it fails."""

    @abstractmethod
    async def files(self) -> dict[str, str]:
        """The stamps of those that show its state."""

    @abstractmethod
    def index_copy(self) -> AbstractAsyncContextManager[str]:
        """Its path. Working on the real one would lock it against its user."""

    async def git(self, *words: str, stdin: str = "", index: str = "") -> str:
        output, data = Capture(_OUTPUT_BYTES), stdin.encode(errors="surrogateescape")
        await self.pipe(words, chunks_of(data), output, {"GIT_INDEX_FILE": index} if index else {})
        if output.truncated:
            raise GitError(f"git {words[0]} printed over the limit of {_OUTPUT_BYTES} bytes")
        return output.data.decode(errors="surrogateescape").removesuffix("\n")

    async def pipe(
        self, words: Collection[str], stdin: AsyncIterable[bytes], stdout: Sink, env: Mapping[str, str] = {}
    ) -> None:
        if (complaint := await self.run(words, stdin, stdout, env)) is not None:
            raise GitError(f"git {next(iter(words))} failed for {self}: {complaint}")

    async def attempt(self, *words: str, stdin: str = "", index: str = "") -> str | None:
        try:
            return await self.git(*words, stdin=stdin, index=index)
        except GitError:
            return None

    async def state(self, also: Collection[str] = ()) -> State:
        """`also` names refs that a partial view must include."""
        form = "--format=%(objectname) %(refname) %(symref) %(if)%(worktreepath)%(then)*%(end)"
        rows = [
            line.split(" ") for line in lines(await self.git("for-each-ref", form, BRANCHES, TAGS, REMOTES))
        ]
        if any(len(row) != 4 or not is_id(row[0]) for row in rows):
            raise GitError(f"the refs of {self} make no sense")
        refs = {name: found for found, name, target, _ in rows if not target}
        branch = await self.attempt("symbolic-ref", "-q", "HEAD") or ""
        commit = refs.get(branch) if branch else await self.attempt("rev-parse", "-q", "--verify", "HEAD")
        async with self.index_copy() as index:
            staged = await self.attempt("write-tree", index=index)
        if not (
            all(map(is_id, filter(None, (commit, staged)))) and (not branch or branch.startswith(BRANCHES))
        ):
            raise GitError(f"the HEAD of {self} makes no sense")
        files = await self.files()
        operation = next((what for name, what in OPERATIONS.items() if name in files), "")
        return State(refs, Checkout(branch, commit, staged, operation), {row[1] for row in rows if row[3]})

    async def has(self, objects: Iterable[str | None]) -> set[str]:
        asked = "".join(f"{each}\n" for each in set(objects) if each)
        found = lines(await self.git("cat-file", "--batch-check=%(objectname)", stdin=asked)) if asked else []
        return set(filter(is_id, found))

    async def leads_to(self, *commits: str | None) -> bool:
        """Whether each is an ancestor of the next. A missing one is passed over."""
        for older, newer in pairwise(filter(None, commits)):
            if older != newer and await self.attempt("merge-base", "--is-ancestor", older, newer) is None:
                return False
        return True

    async def tree_of(self, commit: str | None) -> str:
        return await (self.git("rev-parse", f"{commit}^{{tree}}") if commit else self.git("mktree"))

    async def move(self, moves: Mapping[str, str | None], before: Mapping[str, str] | None = None) -> bool:
        """Only if each is still as it was. Deletions go first, as they may free a name."""
        old = {
            ref: "" if before is None else before.get(ref) or "0" * len(new or "")
            for ref, new in moves.items()
        }
        deletions = "".join(f"delete {ref}\0{old[ref]}\0" for ref, new in moves.items() if not new)
        updates = "".join(f"update {ref}\0{new}\0{old[ref]}\0" for ref, new in moves.items() if new)
        for script in filter(None, (deletions, updates)):
            if (
                await self.attempt("update-ref", "--no-deref", "-m", "keyless", "-z", "--stdin", stdin=script)
                is None
            ):
                return False
        return True

    async def stage(self, start: str | None, end: str) -> bool:
        """Makes that change in the index, and keeps its other changes. With no start, it keeps none."""
        how = ["-m", "-i", start, end] if start else ["--reset", "-i", end]
        return start == end or await self.attempt("read-tree", *how) is not None

    async def check_out(self, checkout: Checkout) -> None:
        """It touches no file."""
        if checkout.branch:
            await self.git("symbolic-ref", "-m", "keyless", "HEAD", checkout.branch)
        else:
            await self.move({"HEAD": checkout.commit})


def lines(text: str) -> list[str]:
    return text.split("\n") if text else []


def is_id(text: str) -> bool:
    return len(text) in (40, 64) and not text.strip("0123456789abcdef")
