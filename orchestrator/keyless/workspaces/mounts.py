"""What is mounted in a sandbox, as whom it runs, and what a mount must not hold."""

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import keyless_certs
import keyless_gateway
import keyless_policies
from keyless import backends
from keyless.host.files import is_within
from keyless.spec.errors import WorkspaceError
from keyless.spec.furniture import HOME, ROOT, User
from keyless.spec.plan import Plan
from keyless.workspaces import private
from keyless_policies.options import WORKSPACE, Mount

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
        self.all = [_checked(mount) for mount in plan.settings.mount]
        self.writable = [mount.source for mount in self.all if not mount.read_only]
        self._check_targets()
        for mount in self.all:
            for path, what in private.own_files(plan).items():
                if is_within(path, mount.source) or is_within(mount.source, path):
                    raise refusal(mount, f"it overlaps {path}, which is {what}, or mount another folder")
        is_local = plan.settings.backend == backends.LOCAL
        self.user = (
            User(os.getuid(), os.getgid()) if is_local else ROOT if plan.settings.root else self._owner()
        )

    def unmounted(self, folders: list[str]) -> list[str]:
        return [folder for folder in folders if folder not in {mount.target for mount in self.all}]

    def covers(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(mount.target) for mount in self.all)

    def own_code(self) -> list[Mount]:
        """What the next run of keyless executes, with the real keys at hand, is read-only."""
        packages = [
            Path(each.__file__ or "").parent for each in (keyless_certs, keyless_gateway, keyless_policies)
        ]
        folders = {*map(private.real, (Path(sys.prefix), Path(__file__).parents[1], *packages))}
        return [
            Mount(
                source=code,
                target=str(PurePosixPath(mount.target, code.relative_to(mount.source))),
                read_only=True,
            )
            for mount in self.all
            for code in sorted(folders)
            if not mount.read_only and mount.source in code.parents and folders.isdisjoint(code.parents)
        ]

    def _check_targets(self) -> None:
        settings, targets = self._plan.settings, [mount.target for mount in self.all]
        if len(set(targets)) < len(targets):
            raise WorkspaceError("two mounts have one target: give each its own, as in --mount DIR:/data")
        if settings.copy_in and WORKSPACE in targets:
            raise WorkspaceError(f"--copy and --mount both fill {WORKSPACE}: give the mount another target")
        volume = self._plan.volume
        if settings.copy_in and (not volume or volume.is_new) and not settings.copy_in.is_dir():
            raise WorkspaceError(f"cannot copy {settings.copy_in}: it is not a folder")
        if settings.copy_out:  # found out now, while there is no work to lose
            with suppress(OSError):
                settings.copy_out.mkdir(parents=True, exist_ok=True)
            if not (settings.copy_out.is_dir() and os.access(settings.copy_out, os.W_OK)):
                raise WorkspaceError(
                    f"cannot copy out to {settings.copy_out}: name a folder you can write to"
                )

    def _owner(self) -> User:
        folders = self.writable or [mount.source for mount in self.all]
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
        raise refusal(mount, "there is no such folder")
    if source.is_file() and mount.target == WORKSPACE:
        raise refusal(
            mount, f"it is a file, so name its place, as in {source.name}:{WORKSPACE}/{source.name}"
        )
    if any(path.is_relative_to(folder) for path in (source, target) for folder in _KERNEL_FOLDERS):
        raise refusal(mount, "/proc, /sys and /dev belong to the kernel")
    if any(PurePosixPath(path).is_relative_to(target) for path in _FURNISHED):
        raise refusal(mount, f"keyless keeps files under {target} in the sandbox. Choose another target")
    return mount.model_copy(update={"source": source})


def _owner_of(path: Path) -> User:
    return User(path.stat().st_uid, path.stat().st_gid)


def refusal(mount: Mount, why: str) -> WorkspaceError:
    return WorkspaceError(f"cannot mount {mount.source}: {why}")
