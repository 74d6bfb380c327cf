"""Where a sandbox's paths are on the host."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from keyless.spec.furniture import HOME
from keyless_policies.options import WORKSPACE

_OWN_FOLDERS = {"workspace", "app", "logs", "tests", "solution", "task"}


class Places:
    """With a view, which needs Linux and the right to make a mount namespace, most paths are as in a container."""

    def __init__(self, folder: Path, shared: Mapping[str, Path], settings_folder: Path) -> None:
        """`shared` maps a sandbox's folders to the host's."""
        self.has_view = sys.platform == "linux"
        self.home, self._root = shared.get(HOME, folder / "home"), folder / "root"
        self._shared = {target: source for target, source in shared.items() if target != HOME}
        self._settings_folder = settings_folder
        for path in (self.home, self._root / WORKSPACE[1:]):
            path.mkdir(parents=True, exist_ok=True)

    def view(self) -> dict[str, object] | None:
        if not self.has_view:
            return None
        binds = {}
        for path in (each for each in Path("/").iterdir() if each.name not in _OWN_FOLDERS and each.is_dir()):
            if path.is_symlink():
                (self._root / path.name).symlink_to(path.readlink())
            else:
                binds[str(path)] = str(path)
        binds |= {target: str(source) for target, source in sorted(self._shared.items())}
        for target in binds:
            (self._root / target[1:]).mkdir(parents=True, exist_ok=True)
        return {"root": str(self._root), "binds": binds}

    def is_moved(self, path: str) -> bool:
        return self.locate(path) != path

    def locate(self, text: str) -> str:
        """A path or a variable, with each path that a command would not find replaced."""
        moved = {HOME: self.home, "/etc/keyless": self._settings_folder}
        if not self.has_view:
            moved |= {WORKSPACE: self._root / WORKSPACE[1:], **self._shared}
        starts = "|".join(map(re.escape, sorted(moved, key=len, reverse=True)))
        return re.sub(rf"(?<![^:= ])(?:{starts})(?![^/: ])", lambda start: str(moved[start[0]]), text)
