"""Brings one repository's two sides into step. What has moved on only one is taken over, and the rest is kept in both."""

import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal

import trio

from keyless.workspaces.git import hazards, packs
from keyless.workspaces.git.inside import Inside
from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.side import (
    AUTOSTASHES,
    BRANCHES,
    REMOTES,
    TAGS,
    Checkout,
    GitError,
    Side,
    State,
    is_id,
    lines,
)

HOSTS = f"{REMOTES}host/"  # where a sandbox sees the host's branches that differ from its own
_STRAY_REF = re.compile(
    r"^(\w+) commit refs/(?!(?:heads|tags|remotes|bisect|prefetch|rewritten)/|stash$)(\S+)$", re.MULTILINE
)

type _Direction = Literal["out", "in", "both"]


@dataclass
class Pairing:
    """What the two sides of a repository last agreed on."""

    folder: str
    git_dir: str  # in the sandbox
    kind: Literal["mount", "copy", "once"]
    label: str = ""  # its refs on the host are under refs/keyless/LABEL
    borrows: bool = False  # whether the sandbox reads the host's objects
    returns: bool = False  # whether its commits go to the host
    host_git_dir: str = ""  # if that is not the folder's .git
    shared_at: str = ""  # a mounted folder's place in the sandbox
    below: str = ""  # the folder's path from the repository's top
    refs: dict[str, str] = field(default_factory=dict)
    checkout: Checkout | None = None
    from_host: dict[str, str] = field(default_factory=dict)  # each ref's last value that was the host's doing
    kept: dict[str, str] = field(default_factory=dict)  # what is under refs/keyless or in the host's stash
    told: list[str] = field(default_factory=list)
    seen_as: dict[str, str] = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)  # the host's files that the sandbox has stand-ins for
    made: list[str] = field(default_factory=list)  # this run's commits, as seen before the host built on them
    before: list[str] = field(default_factory=list)  # the commits that are not this run's work


@dataclass
class Exchange:
    pairing: Pairing
    host: OnHost
    inside: Inside
    warn: Callable[[str], None]
    most_bytes: int
    _ours: State = field(init=False)
    _theirs: State = field(init=False)

    async def bring_out(self, *, with_files: bool, is_last: bool) -> None:
        """`with_files`: the host's files are the sandbox's, so its checkout can follow."""
        pairing, host = self.pairing, self.host
        await self._look()
        ours, theirs = self._ours, self._theirs
        changed = [
            ref
            for ref in self._names()
            if not ref.startswith(REMOTES)
            and theirs.refs.get(ref) not in (ours.refs.get(ref), pairing.refs.get(ref))
        ]
        stashes, strays = (await self._stashes(), await self._strays()) if is_last else ({}, {})
        wanted = {
            *map(theirs.refs.get, changed),
            theirs.checkout.commit,
            theirs.checkout.staged,
            *stashes,
            *strays.values(),
        }
        try:
            if await self._carry(self.inside, host, wanted, theirs) or is_last:
                await packs.bring_large_files(self.inside, host, self.most_bytes)
            directions = {ref: await self._direction(ref, host) for ref in changed}
            unsafe = await hazards.among(wanted - {*stashes}, host, ours, pairing.withheld)
            moves = {ref: theirs.refs.get(ref) for ref, way in directions.items() if way == "out"}
            moves = {
                ref: new
                for ref, new in moves.items()
                if new not in unsafe and self._is_unmistakable(ref) and await host.accepts(ref, new)
            }
            await self._keep_what_is_dropped(moves)
            follows = with_files and (
                theirs.checkout.branch or await host.accepts("HEAD", theirs.checkout.commit)
            )
            follows = follows and unsafe.keys().isdisjoint((theirs.checkout.commit, theirs.checkout.staged))
            moved = await self._take_over(host, ours, theirs, moves, follows=bool(follows and host.top))
            await self._release(moved)
            held = {
                ref: new
                for ref in changed
                if (new := theirs.refs.get(ref)) and ref not in moved and directions[ref] != "in"
            }
            await self._keep({_short(ref): new for ref, new in held.items()})
            for ref, commit in held.items():
                if (is_both := directions[ref] == "both") or is_last:
                    self._tell_of_held(ref, commit, unsafe.get(commit), is_both=is_both)
            if is_last:
                await self._keep_loose_ends(stashes)
                await self._keep(strays, "-left")
                for name, commit in strays.items():
                    self.tell(f"the sandbox's {name} is kept as {self._name(name, '-left')[5:]}", commit)
        finally:
            if changed or stashes or strays or ours.checkout != theirs.checkout:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(host.give_back)

    async def bring_in(self, search: Callable[[str], Awaitable[None]] | None, *, with_files: bool) -> None:
        """`search` is given the revisions that are to be sent. With none, the sandbox reads the host's objects."""
        pairing, inside = self.pairing, self.inside
        await self._look()
        ours, theirs = self._ours, self._theirs
        changed = [
            ref
            for ref in self._names()
            if ours.refs.get(ref) not in (theirs.refs.get(ref), pairing.refs.get(ref))
        ]
        if search:
            wanted = {
                *map(ours.refs.get, changed),
                *((ours.checkout.commit, ours.checkout.staged) if with_files else ()),
            }
            await self._carry(self.host, inside, wanted, ours, search)
        moves = {ref: ours.refs.get(ref) for ref in changed if await self._direction(ref, inside) == "in"}
        moved = await self._take_over(inside, theirs, ours, moves, follows=with_files and bool(self.host.top))
        pairing.from_host |= {ref: ours.refs[ref] for ref in moved if ref in ours.refs}
        pairing.before = list({*pairing.before, *filter(None, map(ours.refs.get, changed))})
        shown = {
            HOSTS + _short(ref): ours.refs.get(ref)
            for ref in changed
            if ref.startswith(BRANCHES) and ref not in moved
        }
        shown = (
            dict.fromkeys(ref for ref in theirs.refs if ref.startswith(HOSTS) and ref not in ours.refs)
            | shown
        )
        await inside.move({ref: new for ref, new in shown.items() if new != theirs.refs.get(ref)})

    def _tell_of_held(self, ref: str, commit: str, hazard: str | None, *, is_both: bool) -> None:
        kept = self._name(_short(ref)).removeprefix("refs/")
        why = (
            "moved on both sides"
            if is_both
            else "is checked out on the host"
            if ref in self._ours.occupied
            else "cannot move here"
        )
        advice = f"Commit all that `git status` shows, new files too, and run `git merge {kept}`"
        if hazard:
            why, advice = hazard, f"Deal with that before you run `git merge {kept}`"
        self.tell(f"{_short(ref)} {why}, so the sandbox's is {kept}. {advice}", commit)

    async def _look(self) -> None:
        pairing = self.pairing
        theirs = self._theirs = await self.inside.state()
        ours = self._ours = await self.host.state({*pairing.refs, *theirs.refs})
        agreed = {
            ref: ours.refs.get(ref) for ref in self._names() if ours.refs.get(ref) == theirs.refs.get(ref)
        }
        pairing.refs = {ref: found for ref, found in (pairing.refs | agreed).items() if found}
        if ours.checkout == theirs.checkout:
            pairing.checkout = ours.checkout

    def _names(self) -> list[str]:
        return sorted({*self._ours.refs, *self._theirs.refs, *self.pairing.refs})

    async def _direction(self, ref: str, judge: Side) -> _Direction:
        base, ours, theirs = (
            refs.get(ref) for refs in (self.pairing.refs, self._ours.refs, self._theirs.refs)
        )
        if theirs == base or ref.startswith(REMOTES):
            return "in"
        if ours == base:
            return "out"
        if ours and theirs and await judge.leads_to(base, theirs, ours):
            return "in"
        is_known = base or self.pairing.checkout  # if not, no one can say which files the host has
        return "out" if ours and theirs and is_known and await judge.leads_to(base, ours, theirs) else "both"

    def _is_unmistakable(self, ref: str) -> bool:
        """A new tag named `main`, or a branch `origin/main`, would change what the user's commands mean."""
        name = ref.split("/", 2)[2]
        rivals = {start + name for start in (BRANCHES, TAGS, REMOTES)} - {ref}
        is_taken = any(each in self._ours.refs or each in self._theirs.refs for each in rivals)
        return ref in self._ours.refs or not (is_taken or name == "HEAD")

    async def _carry(
        self,
        source: Side,
        target: Side,
        wanted: set[str | None],
        state: State,
        search: Callable[[str], Awaitable[None]] | None = None,
    ) -> bool:
        if not (missing := set(filter(None, wanted)) - await target.has(wanted)):
            return False
        known = await source.has(
            await target.has(
                [
                    *self.pairing.refs.values(),
                    *state.refs.values(),
                    *self.pairing.kept.values(),
                    *self.pairing.before,
                ]
            )
        )
        asked = packs.revisions(missing, known)
        if search:
            await search(asked)
        await packs.carry(source, target, asked, self.most_bytes)
        if await target.has(missing) != missing:
            raise GitError(f"{source} did not send the commits that it named")
        return True

    async def _take_over(
        self, follower: Side, own: State, leader: State, moves: dict[str, str | None], *, follows: bool
    ) -> set[str]:
        """Returns the refs that were moved. A branch that is checked out moves only along with its index."""
        pairing, here, there = self.pairing, own.checkout, leader.checkout
        follows = follows and await self._stage(follower, own, there, moves)
        busy = {*own.refs} if here.operation else {*own.occupied, here.branch} - {""}
        free = {here.branch, there.branch} - (own.occupied - {here.branch}) if follows else set()
        moves = {
            ref: new
            for ref, new in moves.items()
            if ref in free or ref not in busy or not ref.startswith(BRANCHES)
        }
        if follows and (here.branch != there.branch or not there.branch):
            await follower.check_out(there)
        if not await follower.move(moves, own.refs):
            moves = {ref: new for ref, new in moves.items() if await follower.move({ref: new}, own.refs)}
        pairing.refs = {ref: found for ref, found in (pairing.refs | moves).items() if found}
        if follows:
            pairing.checkout = self._theirs.checkout = self._ours.checkout = there
            if here.operation:
                stashed = self.host.commits_in(AUTOSTASHES)
                await self._keep({f"before/autostash-{each[:7]}": each for each in stashed}, "-host")
                self.host.forget_operation()
        return set(moves)

    async def _stage(self, follower: Side, own: State, there: Checkout, moves: dict[str, str | None]) -> bool:
        base, here = self.pairing.checkout, own.checkout
        if not (base and there.staged) or there in (base, here) or there.operation:
            return False
        if there.branch and (
            moves.get(there.branch, own.refs.get(there.branch)) != there.commit
            or there.branch in own.occupied - {here.branch}
        ):
            return False
        if here.operation:  # which the sandbox took over at its start, and has now finished
            return follower is self.host and here == base and await follower.stage(None, there.staged)
        if here.position == base.position:
            return await follower.stage(base.staged, there.staged)
        is_behind = here.branch == there.branch and (here.commit == there.commit or here.branch in moves)
        return is_behind and await follower.stage(await follower.tree_of(here.commit), there.staged)

    async def _keep_what_is_dropped(self, moves: dict[str, str | None]) -> None:
        tips = (
            await self.host.has(
                found for ref, found in self._theirs.refs.items() if not ref.startswith(REMOTES)
            )
            if moves.keys() & self.pairing.from_host.keys()
            else ()
        )
        for ref, new in moves.items():
            if not (old := self.pairing.from_host.get(ref)) or ref not in self._ours.refs:
                continue
            if ref.startswith(TAGS) or await self.host.attempt(
                "rev-list", "-1", "--stdin", stdin=packs.revisions([old], tips)
            ):
                await self._keep({(name := f"before/{_short(ref)}-{old[:7]}"): old}, "-host")
                deed = f"the sandbox {'rewrote' if new else 'deleted'} {_short(ref)}"
                self.tell(f"{deed}. What it was is kept as {self._name(name, '-host')[5:]}")

    async def _stashes(self) -> dict[str, str]:
        """Oldest first, and only those that the host has not had."""
        entries = lines(await self.inside.attempt("log", "-g", "--format=%H %gs", "refs/stash", "--") or "")
        found = dict(entry.partition(" ")[::2] for entry in reversed(entries))
        for name in AUTOSTASHES:
            found[os.fsdecode(await self.inside.read(name)).strip()] = "autostash"
        return {
            each: title[:200]
            for each, title in found.items()
            if is_id(each) and each not in self.pairing.kept
        }

    async def _strays(self) -> dict[str, str]:
        """Commits that no branch or tag holds, such as notes and other worktrees' HEADs, each by a name."""
        form = "--format=%(objectname) %(objecttype) %(refname)"
        refs = re.findall(_STRAY_REF, await self.inside.attempt("for-each-ref", form) or "")
        others = (await self.inside.attempt("worktree", "list", "--porcelain") or "").partition("\n\n")[2]
        heads = re.findall(r"^HEAD (\w+)\ndetached", others, re.MULTILINE)
        found = [*refs, *((head, f"worktree-{head[:7]}") for head in heads)]
        return {name: commit for commit, name in found if is_id(commit)}

    async def _keep_loose_ends(self, stashes: dict[str, str]) -> None:
        host, there = self.host, self._theirs.checkout
        for stash, title in stashes.items():
            words = ["update-ref", "--create-reflog", "-m", f"from the sandbox: {title}", "refs/stash"]
            await host.git(*words, await host.real(stash))
            self.pairing.kept[stash] = stash
            self.tell(f"the sandbox left a stash, which is now in `git stash list`: {title}", stash)
        if there in (self.pairing.checkout, self._ours.checkout):
            return
        if there.branch and there.branch != self._ours.checkout.branch and self.pairing.kind != "once":
            self.tell(
                f"the sandbox's files are from {_short(there.branch)}, which you are not on, so they may show as changes"
            )
        if there.commit and not there.branch:
            await self._keep({"HEAD": there.commit}, "-left")
            where = f"in the middle of {there.operation}" if there.operation else "on no branch"
            self.tell(
                f"the sandbox stopped {where}. Its commits so far are at {self._name('HEAD', '-left')[5:]}",
                there.commit,
            )
        elif there.operation:
            self.tell(
                f"the sandbox stopped in the middle of {there.operation}, which its files may still show"
            )
        base = self.pairing.checkout
        if (
            there.staged
            and there.staged not in (await host.tree_of(there.commit), base and base.staged)
            and there.staged not in self.pairing.kept
        ):
            commit = await host.git(
                "commit-tree",
                "--no-gpg-sign",
                "-m",
                "staged",
                *(["-p", there.commit] if there.commit else []),
                there.staged,
            )
            await self._keep({(name := f"staged-{there.staged[:7]}"): commit}, "-left")
            self.pairing.kept[there.staged] = commit
            self.tell(f"what the sandbox had staged is kept as {self._name(name, '-left')[5:]}")

    async def _keep(self, commits: dict[str, str], group: str = "") -> None:
        refs = {self._name(name, group): commit for name, commit in commits.items()}
        refs = {ref: commit for ref, commit in refs.items() if self.pairing.kept.get(ref) != commit}
        folders = {str(each) for ref in refs for each in PurePosixPath(ref).parents}
        clashes = {
            old
            for old in (self.pairing.kept if refs else ())
            if old in folders or not refs.keys().isdisjoint(map(str, PurePosixPath(old).parents))
        }
        if not await self.host.move({**dict.fromkeys(clashes), **refs}):
            raise GitError(f"the sandbox's commits could not be kept in {self.host}: is it writable?")
        self.pairing.kept = {
            ref: commit for ref, commit in self.pairing.kept.items() if ref not in clashes
        } | refs

    async def _release(self, moved: set[str]) -> None:
        if refs := [ref for each in moved if self.pairing.kept.pop(ref := self._name(_short(each)), None)]:
            await self.host.move(dict.fromkeys(refs))

    def _name(self, name: str, group: str = "") -> str:
        return f"refs/keyless/{self.pairing.label}{group}/{name}"

    def tell(self, text: str, about: str = "") -> None:
        if (key := f"{about} {text}") not in self.pairing.told:
            self.pairing.told.append(key)
            self.warn(f"{self.pairing.folder}: {text}")


def _short(ref: str) -> str:
    return ref.removeprefix(BRANCHES).removeprefix("refs/")
