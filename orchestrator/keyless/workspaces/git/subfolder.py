"""A folder below a repository's top, as a repository of its own. The rest, and its history, stay on the host."""

import re
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha1, sha256
from pathlib import Path

from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.side import BRANCHES, Checkout, State, lines

_HISTORY_COMMITS = 200


@dataclass
class Subfolder(OnHost):
    """Its ids are of the commits that the sandbox sees, whose trees are that folder's alone."""

    below: str = ""
    seen_as: dict[str, str] = field(default_factory=dict)  # by the real commit
    _real: State = field(default_factory=lambda: State({}, Checkout("", None, None)))

    async def state(self, also: Collection[str] = ()) -> State:
        real = self._real = await super().state()
        names = [
            ref for ref in {real.checkout.branch, *also} if ref in real.refs and ref.startswith(BRANCHES)
        ]
        refs = {ref: seen for ref in names if (seen := await self._seen(real.refs[ref]))}
        staged = real.checkout.staged and await self._part_of(real.checkout.staged)
        commit = real.checkout.commit and await self._seen(real.checkout.commit)
        return State(refs, replace(real.checkout, commit=commit, staged=staged), real.occupied)

    async def accepts(self, ref: str, new: str | None) -> bool:
        """A rewrite would also drop what those commits did outside the folder."""
        onto = self._onto(ref)
        return bool(
            new
            and (ref.startswith(BRANCHES) or ref == "HEAD")
            and await self.leads_to(onto, await self._lifted(new, onto))
        )

    async def real(self, commit: str) -> str:
        return await self._lifted(commit, self._onto("HEAD"))

    async def move(self, moves: Mapping[str, str | None], before: Mapping[str, str] | None = None) -> bool:
        lifted = {ref: new and await self._lifted(new, self._onto(ref)) for ref, new in moves.items()}
        if moved := await super().move(lifted, None if before is None else self._real.refs):
            self.seen_as |= {
                str(lifted[ref]): new for ref, new in moves.items() if new and before is not None
            }
        return moved

    async def stage(self, start: str | None, end: str) -> bool:
        whole = self._real.checkout.staged
        return bool(start and whole) and await super().stage(
            await self._with(whole, str(start)), await self._with(whole, end)
        )

    def _onto(self, ref: str) -> str | None:
        return self._real.refs.get(ref) or self._real.checkout.commit

    async def _part_of(self, tree: str) -> str:
        return await self.attempt(
            "rev-parse", "-q", "--verify", f"{tree}:{self.below}"
        ) or await self.tree_of(None)

    async def _seen(self, tip: str) -> str | None:
        """The first-parent commits that changed the folder, since the last one that is known."""
        if tip in self.seen_as:
            return self.seen_as[tip]
        limit = f"--max-count={_HISTORY_COMMITS}"
        chain = lines(await self.git("rev-list", "--first-parent", tip)) if self.seen_as else []
        known = next((each for each in chain if each in self.seen_as), None)
        words = [f"^{known}"] if known else [limit]
        changes = lines(
            await self.git(
                "rev-list", "--first-parent", "--reverse", *words, tip, "--", f":(top,literal){self.below}"
            )
        )
        parts = await self.git(
            "cat-file",
            "--batch-check=%(objectname)",
            stdin="".join(f"{each}:{self.below}\n" for each in changes),
        )
        seen, made = self.seen_as.get(known or ""), []
        for commit, raw, part in zip(changes, await self._read(changes), lines(parts), strict=True):
            made.append(
                _rewritten(raw, await self.tree_of(None) if " " in part else part, filter(None, [seen]))
            )
            seen = self.seen_as[commit] = _id_of(made[-1], len(tip))
        await self._write(made)
        if seen:
            self.seen_as[tip] = seen
        return seen

    async def _lifted(self, tip: str, onto: str | None) -> str:
        real_of = {seen: real for real, seen in self.seen_as.items()}
        real_of |= {seen: onto} if onto and (seen := await self._seen(onto)) else {}
        known = "".join(f"^{each}\n" for each in real_of)
        history = await self.git(
            "rev-list",
            "--reverse",
            "--topo-order",
            "--parents",
            "--ignore-missing",
            "--stdin",
            stdin=f"{tip}\n{known}",
        )
        rows = [line.split() for line in lines(history)]
        for (commit, *parents), raw in zip(rows, await self._read([row[0] for row in rows]), strict=True):
            reals = [real_of[parent] for parent in parents]
            tree = await self._with(reals[0] if reals else None, await self.tree_of(commit))
            real_of[commit] = await self.git(
                "hash-object", "-w", "-t", "commit", "--stdin", stdin=_rewritten(raw, tree, reals)
            )
        return real_of.get(tip, tip)

    async def _with(self, whole: str | None, part: str, below: str | None = None) -> str:
        """The tree in which the folder is that part."""
        name, _, deeper = (below or self.below).partition("/")
        listing = await self.git("ls-tree", "-z", "--full-tree", whole) if whole else ""
        entries = {entry.partition("\t")[2]: entry for entry in listing.split("\0")[:-1]}
        if deeper:
            part = await self._with(entries[name].split()[2] if name in entries else None, part, deeper)
        entries[name] = f"040000 tree {part}\t{name}" * (part != await self.tree_of(None))
        return await self.git(
            "mktree", "-z", "--missing", stdin="".join(f"{each}\0" for each in entries.values() if each)
        )

    async def _read(self, commits: list[str]) -> list[str]:
        text = await self.git(
            "cat-file", "--batch=%(objectname) keyless", stdin="".join(f"{each}\n" for each in commits)
        )
        pieces = re.split(rf"(?:^|\n)(?:{'|'.join(commits)}) keyless\n", text) if commits else [""]
        return pieces[1:]

    async def _write(self, commits: list[str]) -> None:
        with tempfile.TemporaryDirectory(prefix="keyless-") as folder:
            for number, text in enumerate(commits):
                Path(folder, str(number)).write_bytes(text.encode(errors="surrogateescape"))
            paths = "".join(f"{folder}/{number}\n" for number in range(len(commits)))
            await self.git("hash-object", "-w", "-t", "commit", "--literally", "--stdin-paths", stdin=paths)


def _rewritten(commit: str, tree: str, parents: Iterable[str]) -> str:
    """A signature would no longer hold, so it goes."""
    head, _, message = commit.partition("\n\n")
    kept = [line for line in head.split("\n") if line.startswith(("author ", "committer ", "encoding "))]
    return "\n".join([f"tree {tree}", *(f"parent {each}" for each in parents), *kept, "", message])


def _id_of(commit: str, length: int) -> str:
    content = commit.encode(errors="surrogateescape")
    return (sha1 if length == 40 else sha256)(b"commit %d\0%b" % (len(content), content)).hexdigest()
