"""What is mounted in a sandbox, as whom it runs, and what a mount must not hold."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from keyless.backends.seam import Storage
from keyless.host.files import is_within
from keyless.spec.errors import WorkspaceError
from keyless.spec.furniture import HOME, ROOT, User
from keyless.spec.plan import Plan
from keyless.workspaces import private
from keyless.workspaces.guards import Guards
from keyless_gateway import Redactor
from keyless_policies.model import Policy
from keyless_policies.options import WORKSPACE, Mount

_NOT_SEARCHED = {"node_modules", "site-packages", "objects"}
_SEARCHED_FILE_BYTES = 1024**2
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_FURNISHED = (
    HOME,
    "/etc/keyless",
    "/etc/ssl/certs",
    "/etc/passwd",
    "/usr/local/share/ca-certificates",
    "/bin",
    "/.keyless",
)


class Mounts:
    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self._plan = plan
        self._warn = warn
        self._mounts = [_checked(mount) for mount in plan.settings.mount]
        self.guards = Guards(self._mounts, warn)
        self.writable = [mount.source for mount in self._mounts if not mount.read_only]
        self._check_targets()
        is_local = plan.settings.backend == "unsafe-local"
        self.user = (
            User(os.getuid(), os.getgid()) if is_local else ROOT if plan.settings.root else self._owner()
        )

    def search(self, policy: Policy, redactor: Redactor) -> None:
        """Refuse a folder that would undo a promise, and find what to guard in the others. It blocks."""
        self.refuse_sources(policy)
        for mount in self._mounts:
            for path, what in private.own_files(self._plan).items():
                if is_within(path, mount.source) or is_within(mount.source, path):
                    raise _refusal(mount, f"it overlaps {path}, which is {what}, or mount another folder")
            for path, status in _walk(mount.source):
                _check_file(mount, path, status, redactor)
                if path.name == ".git" and not mount.read_only:
                    self.guards.protect_repository(mount, path)
            if not mount.read_only:
                self.guards.protect_own_code(mount)

    def refuse_sources(self, policy: Policy) -> None:
        for mount in self._mounts:
            for path, name in private.source_files(policy).items():
                if is_within(path, mount.source):
                    raise _refusal(mount, f"{name} is read from {path}. Move that file, or use --copy")

    def storage(self) -> Storage:
        volume = self._plan.volume
        volumes = {WORKSPACE: volume.name} if volume and self.unmounted([WORKSPACE]) else {}
        return Storage([*self._mounts, *self.guards.mounts], volumes)

    def unmounted(self, folders: list[str]) -> list[str]:
        return [folder for folder in folders if folder not in {mount.target for mount in self._mounts}]

    @property
    def all(self) -> list[Mount]:
        return self._mounts

    def covers(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(mount.target) for mount in self._mounts)

    def _check_targets(self) -> None:
        settings, targets = self._plan.settings, [mount.target for mount in self._mounts]
        if len(set(targets)) < len(targets):
            raise WorkspaceError("two mounts have one target: give each its own, as in --mount DIR:/data")
        if settings.copy_in and WORKSPACE in targets:
            raise WorkspaceError(f"--copy and --mount both fill {WORKSPACE}: give the mount another target")
        if settings.copy_in and not settings.copy_in.is_dir():
            raise WorkspaceError(f"cannot copy {settings.copy_in}: it is not a folder")
        if settings.copy_out:  # found out now, while there is no work to lose
            with suppress(OSError):
                settings.copy_out.mkdir(parents=True, exist_ok=True)
            if not (settings.copy_out.is_dir() and os.access(settings.copy_out, os.W_OK)):
                raise WorkspaceError(
                    f"cannot copy out to {settings.copy_out}: name a folder you can write to"
                )

    def _owner(self) -> User:
        folders = self.writable or [mount.source for mount in self._mounts]
        user = next((owner for owner in map(_owner_of, folders) if owner.uid), User())
        for folder in self.writable:
            status = folder.stat()
            if status.st_uid != user.uid and not status.st_mode & stat.S_IWOTH:
                self._warn(
                    f"{folder} belongs to uid {status.st_uid}, so the sandbox (uid {user.uid}) cannot write "
                    "to it. Give the folder to an ordinary user, or pass --root"
                )
        return User(user.uid, user.gid or User().gid)


def _checked(mount: Mount) -> Mount:
    source, target = private.real(mount.source), PurePosixPath(mount.target)
    if not (source.is_dir() or source.is_file()):
        raise _refusal(mount, "there is no such folder")
    if source.is_file() and mount.target == WORKSPACE:
        raise _refusal(
            mount, f"it is a file, so name its place, as in {source.name}:{WORKSPACE}/{source.name}"
        )
    if any(path.is_relative_to(folder) for path in (source, target) for folder in _KERNEL_FOLDERS):
        raise _refusal(mount, "/proc, /sys and /dev belong to the kernel")
    if any(PurePosixPath(path).is_relative_to(target) for path in _FURNISHED):
        raise _refusal(mount, f"keyless keeps files under {target} in the sandbox. Choose another target")
    return mount.model_copy(update={"source": source})


def _walk(top: Path) -> Iterator[tuple[Path, os.stat_result]]:
    pending = [(top, top.lstat())]
    while pending:
        yield (entry := pending.pop())
        if stat.S_ISDIR(entry[1].st_mode):
            with suppress(OSError), os.scandir(entry[0]) as children:
                for child in children:
                    with suppress(OSError):
                        pending.append((Path(child.path), child.stat(follow_symlinks=False)))


def _check_file(mount: Mount, path: Path, status: os.stat_result, redactor: Redactor) -> None:
    if stat.S_ISSOCK(status.st_mode):
        raise _refusal(mount, f"{path} is a socket, which would be a way out. Move it, or use --copy")
    if _NOT_SEARCHED.isdisjoint(path.parts[len(mount.source.parts) :]):
        for name in private.values_in(path, redactor, _SEARCHED_FILE_BYTES):
            raise _refusal(mount, f"{path} holds the real value of {name}. Move that file, or use --copy")


def _owner_of(path: Path) -> User:
    return User(path.stat().st_uid, path.stat().st_gid)


def _refusal(mount: Mount, why: str) -> WorkspaceError:
    return WorkspaceError(f"cannot mount {mount.source}: {why}")
