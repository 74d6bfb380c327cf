"""Where a sandbox's paths are on the host."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import trio

from keyless.local import view_program
from keyless.sandbox.furnishing import HOME
from keyless_policies.options import WORKSPACE

_OWN_FOLDERS = {"workspace", "app", "logs", "tests", "solution", "task"}


class Places:
    def __init__(self, folder: Path, shared: Mapping[str, Path], settings_folder: Path) -> None:
        """`shared` maps a sandbox's folders to the host's."""
        self.has_view = False
        self._root = folder / "root"
        self._root.mkdir()
        (folder / "home").mkdir()
        self._shared = shared
        self._moved = {**shared, HOME: folder / "home", "/etc/keyless": settings_folder}
        self._hosts = [
            path for path in Path("/").iterdir() if path.name not in _OWN_FOLDERS and path.is_dir()
        ]
        for path in self._hosts:
            (self._root / path.name).symlink_to(path.readlink()) if path.is_symlink() else (
                self._root / path.name
            ).mkdir()
        for target in (WORKSPACE, *shared):
            (self._root / target[1:]).mkdir(parents=True, exist_ok=True)

    async def try_view(self) -> None:
        """It needs Linux, and the right to make a mount namespace."""
        self.has_view = sys.platform == "linux"
        done = await trio.run_process(self.launcher(["/bin/sh", "-c", ":"]), capture_stderr=True, check=False)
        self.has_view &= done.returncode == 0

    def launcher(self, argv: list[str]) -> list[str]:
        if not self.has_view:
            return argv
        binds = {str(path): str(path) for path in self._hosts if not path.is_symlink()}
        binds |= {target: str(source) for target, source in sorted(self._shared.items())}
        return [sys.executable, "-I", "-S", view_program.__file__, str(self._root), json.dumps(binds), *argv]

    def on_host(self, path: str) -> Path:
        pure = PurePosixPath(path)
        for start in sorted(self._moved, key=len, reverse=True):
            if pure.is_relative_to(start):
                return self._moved[start] / pure.relative_to(start)
        is_ours = self.has_view or pure.is_relative_to(WORKSPACE)
        return (
            self._root / path.lstrip("/")
            if is_ours and Path(*pure.parts[:2]) not in self._hosts
            else Path(path)
        )

    def for_command(self, text: str) -> str:
        """A variable or a folder, with the paths that a command would not find replaced."""
        for start in (HOME, "/etc/keyless", *([] if self.has_view else [WORKSPACE])):
            text = text.replace(start, str(self.on_host(start)))
        return text
