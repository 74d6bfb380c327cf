"""Keeps the repositories that a sandbox makes or changes from making the host's git run anything.

What could is renamed, and never deleted. All of it blocks, and follows no link, as the sandbox may still run.
"""

import hashlib
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keyless.workspaces.git.configs import harmless_lines
from keyless.workspaces.hostfolder import fingerprint_in, open_in, opened, set_aside, status_in

_CONFIG_BYTES = 1024**2
_STEERING = {"config", "config.worktree", "commondir", "hooks", "rebase-merge", "rebase-apply", "sequencer"}
_STEERING_AT_REST = {"rebase-merge", "rebase-apply", "sequencer"}  # only `--continue` runs these


def folded(name: str) -> str:
    """As the file systems that ignore case and some characters take it."""
    return (
        name.lower()
        if name.isascii()
        else "".join(
            c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf"
        ).casefold()
    )


def is_dot_git(name: str) -> bool:
    return folded(name) == ".git"


def is_git_folder(children: Collection[str]) -> bool:
    if len(children) < 2 or not any(len(name) < 12 and folded(name) == "head" for name in children):
        return False
    names = set(map(folded, children))
    return "commondir" in names or {"objects", "refs"} <= names


@dataclass
class Defuser:
    top: Path
    trusted: dict[str, str]  # the digest of each repository that was there before, by its folder
    warn: Callable[[str], None]

    def digest(self, name: str) -> str | None:
        """Of all that steers git in that folder. None if it is no repository."""
        with suppress(OSError), opened(self.top, name) as folder:
            if is_git_folder(children := os.listdir(folder)):
                prints = [
                    (each, fingerprint_in(folder, each))
                    for each in sorted(children)
                    if folded(each) in _STEERING
                ]
                return hashlib.sha256(repr([prints, list(self._hooks(name))]).encode()).hexdigest()
        return None

    def check_folder(self, name: str, *, is_last: bool) -> None:
        if self.digest(name) in (None, self.trusted.get(name)):
            return
        with suppress(FileNotFoundError), opened(self.top, name) as folder:
            for child in os.listdir(folder):
                if folded(child) in _STEERING and (is_last or folded(child) not in _STEERING_AT_REST):
                    self._disarm(folder, name, child)

    def check_pointer(self, name: str, *, is_last: bool, git_dir: Path | None = None) -> None:
        """A `.git` that is a file or a link. `git_dir` is where the host keeps that folder's repository."""
        parent, _, child = name.rpartition("/")
        with suppress(FileNotFoundError), opened(self.top, parent) as folder:
            here, text = self.top / parent, _text_of(folder, child)
            target = (
                Path(os.path.realpath(here / text.removeprefix("gitdir: ").rstrip("\r\n")))
                if text.startswith("gitdir: ") and "\0" not in text
                else None
            )
            if target and (_belongs_to(target, here) or not (is_last or os.path.lexists(target))):
                return
            self._set_aside(folder, parent, child)
            if git_dir and _belongs_to(git_dir, here):
                _write_like(folder, child, f"gitdir: {os.path.relpath(git_dir, here)}\n")

    def _disarm(self, folder: int, name: str, child: str) -> None:
        status, text = status_in(folder, child), _text_of(folder, child)
        if child == "hooks" and status and stat.S_ISDIR(status.st_mode) and not any(self._hooks(name)):
            return
        if (
            child == "commondir"
            and text == "../..\n"
            and name.split("/")[-2:-1] == ["worktrees"]
            and self.digest("/".join(name.split("/")[:-2]))
        ):
            return
        harmless = "".join(f"{line}\n" for line in harmless_lines(text))
        if child != "config" or harmless != text or not text:
            self._set_aside(folder, name, child)
            if child == "config" and harmless:
                _write_like(folder, child, harmless)

    def _hooks(self, name: str) -> Iterator[tuple[str, str | None]]:
        with suppress(FileNotFoundError, NotADirectoryError), opened(self.top, f"{name}/hooks") as hooks:
            yield from (
                (each, fingerprint_in(hooks, each))
                for each in sorted(os.listdir(hooks))
                if not each.endswith(".sample")
            )

    def _set_aside(self, folder: int, parent: str, child: str) -> None:
        self.warn(
            f"{self.top / parent / child} could make git run something, so it is now {set_aside(folder, child)}"
        )


def _text_of(folder: int, name: str) -> str:
    """Nothing, unless it is a small regular file."""
    if (
        (status := status_in(folder, name))
        and stat.S_ISREG(status.st_mode)
        and status.st_size < _CONFIG_BYTES
    ):
        with suppress(OSError), open_in(folder, name, "rb") as file:
            return file.read(_CONFIG_BYTES).decode(errors="replace")
    return ""


def _write_like(folder: int, name: str, text: str) -> None:
    with suppress(OSError), open_in(folder, name, "xb") as file:  # without it, git does nothing either
        file.write(text.encode())
        os.fchown(file.fileno(), os.fstat(folder).st_uid, os.fstat(folder).st_gid)


def _belongs_to(git_dir: Path, folder: Path) -> bool:
    """Whether it names that folder as its own, as a linked worktree's and a submodule's do."""
    with suppress(OSError), opened(git_dir, "") as theirs:
        back = re.search(r"^\s*worktree = (.+)$", _text_of(theirs, "config"), re.MULTILINE)
        named = back[1] if back else _text_of(theirs, "gitdir").rstrip("\n").removesuffix("/.git")
        return bool(named) and "\0" not in named and Path(os.path.realpath(git_dir / named)) == folder
    return False
