"""The host's files, as far as a Compose file may have them. It may be a stranger's, or the sandbox's own work."""

import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import trio
from pathspec import GitIgnoreSpec

from keyless.guest.client import Guest
from keyless.guest.program import trees
from keyless.spec.plan import Plan
from keyless.workspaces import masks, private
from keyless.workspaces.defusing import is_dot_git
from keyless.workspaces.git.onhost import staged_version
from keyless.workspaces.masks import Masker
from keyless.workspaces.packing import Packer
from keyless_gateway import Redactor


@dataclass
class ProjectFiles:
    plan: Plan
    redactor: Redactor
    masker: Masker
    warn: Callable[[str], None]
    folders: list[Path]  # those of the files that the user has named

    def find(self, top: Path, folder: Path, text: str) -> Path:
        """`top` is the folder of the file that the user named. Raises ValueError, or OSError."""
        path, wider = private.real(folder / text), self.plan.main.within if self.plan.main else None
        if text.startswith("~") or not any(
            path.is_relative_to(each) for each in (top, *self._shared, *filter(None, [wider]))
        ):
            raise ValueError(
                f"{text} is outside the project's folder, and a service gets none of the host's other files"
            )
        if self.is_closed(path):
            raise ValueError(f"{text} is hidden, or is git's or keyless's own")
        if not (path.is_file() or path.is_dir()):
            raise ValueError(f"there is no file or folder {text}")
        return path

    async def shown(self, path: Path, *, holds_secrets: bool = True) -> bytes:
        """As the sandbox sees it, or else as it would a credential file. Raises ValueError."""
        try:
            with private.open_file(path) as file:
                content = file.read(masks.MOST_BYTES + 1)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        redactor = self.redactor
        clean = redactor.source(path, content) if path in redactor.sources else redactor.content(content)
        if clean is None:
            raise ValueError(f"a secret is read from {path}, and cannot be taken out of it")
        is_plain = not holds_secrets or any(map(path.is_relative_to, self._shared))
        if self._is_revealed(path) or (is_plain and not masks.is_credential_file(str(path))):
            return clean
        masked, labels = self.masker.mask(str(path), clean, await staged_version(path))
        if labels and not any(map(path.is_relative_to, self._shared)):  # or sharing it says so
            self.warn(
                f"masked for services in {path}: {', '.join(labels)}. To keep them, pass --reveal {path.name}"
            )
        return masked

    async def copy(self, source: Path, guest: Guest, target: str) -> None:
        def choose(folder: str, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
            return [entry for entry in entries if not self.is_closed(Path(entry.path))]

        listing = await trio.to_thread.run_sync(trees.listing, str(source), choose)
        masked = {
            name: await self.shown(source / name)
            for name, stamp in listing.items()
            if stamp[0] == "f" and masks.is_credential_file(str(source / name))
        }
        packer = Packer(
            self.redactor, mode=lambda mode, path: mode | (mode & 0o500) // 0o100 * 0o11, masked=masked
        )
        folder, name = posixpath.split(target)
        await guest.put_tree(folder, packer.pack(source, name, listing))

    def stays_out_of_builds(self, path: Path) -> bool:
        """It blocks."""
        if self.is_closed(path) or self._holds_real_values(path):
            return True
        if (
            self._is_revealed(path)
            or path.is_symlink()
            or not (masks.is_credential_file(str(path)) and path.is_file())
        ):
            return False
        with private.open_file(path) as file:
            labels = Masker(()).mask(str(path), file.read(masks.MOST_BYTES + 1), b"")[1]
        if labels:
            self.warn(
                f"{path} is left out of the build, as it holds secrets. To keep it, pass --reveal {path.name}"
            )
        return bool(labels)

    @cached_property
    def _holds_real_values(self) -> Callable[[Path], bool]:
        return private.kept_from_builds([(self.plan, self.redactor)], self.warn)

    @cached_property
    def _shared(self) -> list[Path]:
        settings = self.plan.settings
        return [
            private.real(each) for each in (settings.copy_in, *(one.source for one in settings.mount)) if each
        ]

    @cached_property
    def _hidden(self) -> GitIgnoreSpec:
        return GitIgnoreSpec.from_lines(self.plan.settings.hide)

    @cached_property
    def _own(self) -> list[Path]:
        return list(map(private.real, private.own_files(self.plan)))

    def _names_of(self, path: Path) -> Iterator[Path]:
        return (path.relative_to(top) for top in (*self._shared, *self.folders) if path.is_relative_to(top))

    def is_closed(self, path: Path) -> bool:
        return any(path.is_relative_to(each) for each in self._own) or any(
            any(map(is_dot_git, name.parts)) or self._hidden.match_file(f"{name}{'/' * path.is_dir()}")
            for name in self._names_of(path)
            if name.parts
        )

    def _is_revealed(self, path: Path) -> bool:
        revealed = self.plan.settings.reveal
        return any(name.is_relative_to(each) for name in (path, *self._names_of(path)) for each in revealed)
