"""Read-only mounts within a writable one, over what the host would later run."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import keyless_certs
import keyless_gateway
import keyless_policies
from keyless.guest.client import Guest
from keyless.spec.errors import WorkspaceError
from keyless.workspaces import private
from keyless_policies.options import Mount

_MOST_REPOSITORIES = 100


class Guards:
    def __init__(self, users_mounts: Sequence[Mount], warn: Callable[[str], None]) -> None:
        self.mounts: dict[Mount, int] = {}  # each with the inode that it must have
        self._users_mounts = users_mounts
        self._warn = warn
        self._repositories = 0

    def protect_repository(self, mount: Mount, git: Path) -> None:
        if git.is_symlink() or git.is_file():
            return self._add(mount, git)
        modules = [root for root, _, names in (git / "modules").walk() if {"HEAD", "config"} <= {*names}]
        self._repositories += 1 + len(modules)
        if self._repositories > _MOST_REPOSITORIES:
            raise WorkspaceError(
                f"cannot mount {mount.source}: it holds over {_MOST_REPOSITORIES} repositories"
            )
        for folder in (git, *modules):
            if not os.path.lexists(hooks := folder / "hooks"):
                with suppress(OSError):
                    hooks.mkdir()
                    os.chown(hooks, folder.stat().st_uid, folder.stat().st_gid, follow_symlinks=False)
            self._add(mount, folder, read_only=False)  # a mount point cannot be renamed
            self._add(mount, hooks)
            self._add(mount, folder / "config")

    def protect_own_code(self, mount: Mount) -> None:
        for code in _own_code():
            if mount.source in code.parents:
                self._add(mount, code)

    async def verify(self, guest: Guest) -> None:
        """Another sandbox could have swapped a guarded path for a link, which the engine would follow."""
        for guard, inode in self.mounts.items():
            if (await guest.status(guard.target)).inode != inode:
                raise WorkspaceError("a mounted repository changed while the sandbox started: try again")

    def _add(self, mount: Mount, path: Path, *, read_only: bool = True) -> None:
        if path.is_symlink():
            self._warn(f"{path} is a link, so the sandbox can change what it leads to")
        elif path.exists():
            target = PurePosixPath(mount.target, path.relative_to(mount.source))
            deeper = (other.target for other in self._users_mounts if len(other.target) > len(mount.target))
            if not any(map(target.is_relative_to, deeper)):
                self.mounts[Mount(source=path, target=str(target), read_only=read_only)] = path.lstat().st_ino


def _own_code() -> list[Path]:
    """What the next run of keyless executes, with the real keys at hand."""
    packages = [
        Path(each.__file__ or "").parent for each in (keyless_certs, keyless_gateway, keyless_policies)
    ]
    folders = {*map(private.real, (Path(sys.prefix), Path(__file__).parents[1], *packages))}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
