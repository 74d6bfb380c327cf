"""A trial's sandbox, in the terms that a task uses: its users, its folders and its scripts."""

import posixpath
import shutil
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import trio

from keyless.backends.seam import DEFAULT_DISK_BYTES
from keyless.sandbox.live import LiveSandbox
from keyless.spec.command import Capture, Command, Exit
from keyless.spec.errors import FileError, SetupError, WorkspaceError
from keyless.spec.furniture import ROOT
from keyless.trials.config import Artifact, Healthcheck
from keyless.workspaces.packing import Packer
from keyless.workspaces.unpacking import Unpacker

LOG_BYTES = 64 * 1024**2
# A script with no #! line is bash's, where there is one.
_SHELL = 'exec "$(command -v bash || echo /bin/sh)" -c "$@"'


def in_shell(script: str) -> list[str]:
    return ["/bin/sh", "-c", _SHELL, "keyless", script]


class Stage:
    def __init__(self, sandbox: LiveSandbox, hardened: bool, private: Collection[Path]) -> None:
        self.sandbox = sandbox
        self.notes: list[str] = []
        self.workdir = sandbox.workdir
        self._hardened = hardened
        self._private = private

    def user(self, wanted: str | int | None) -> str:
        if self._hardened:
            return str(self.sandbox.mounts.user)
        return str(self.sandbox.image.user or ROOT) if wanted is None else str(wanted)

    async def run(
        self, argv: Sequence[str], user: str, env: Mapping[str, str], timeout: float | None, log: Path
    ) -> Exit:
        async def write(data: bytes) -> None:
            if file.tell() < LOG_BYTES:
                file.write(
                    data if file.tell() + len(data) < LOG_BYTES else data + b"\n[the rest is left out]\n"
                )

        image_env = (
            {} if self._hardened else {"HOME": home} if (home := self.sandbox.image.env.get("HOME")) else {}
        )
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            command = Command(argv, user, self.workdir, {**image_env, **env}, timeout)
            return await self.sandbox.process(command).run(None, write, write)

    async def as_root(self, script: str, *arguments: str) -> None:
        output = Capture(1000, keep_end=True)
        command = Command(["/bin/sh", "-ec", script, "keyless", *arguments], "0", "/", timeout=300)
        if (await self.sandbox.process(command).run(None, output, output)).code:
            raise SetupError(f"the sandbox could not be prepared: {output.text}")

    async def prepare(self) -> None:
        logs = "mkdir -p /logs/agent /logs/verifier /logs/artifacts; chmod 777 /logs/agent /logs/verifier /logs/artifacts"
        # Podman's / has no write bit, which stops a root without capabilities.
        await self.as_root(f'[ -w / ] || chmod u+w /; {logs}; mkdir -p "$1"', self.workdir)

    async def renew(self, folder: str) -> None:
        """An empty folder that all may write to. Root here may be unable to delete what a user made."""
        await self.as_root(
            'old=$1.old-$$; mv "$1" "$old" || :; rm -rf "$old" || :; mkdir -p "$1"; chmod 777 "$1"', folder
        )

    async def upload(
        self, source: Path, target: str, left_out: Collection[Path] = (), *, writable: bool = False
    ) -> None:
        redactor, mode = self.sandbox.session.redactor, _open_to_all if writable else _read_only
        packer = Packer(redactor, [*self._private, *left_out], mode)
        if writable and self._hardened:  # the image's own folders there are root's
            folders = [f"{target}/{path.relative_to(source)}" for path, _, _ in source.walk()][1:]
            await self.as_root('chmod 777 "$@" 2>/dev/null || :', *folders)
        guest = await self.sandbox.guest_of(None if writable else "0")
        await guest.put_tree(target, packer.pack(source.resolve(), ""))

    async def download(self, source: str, folder: Path, name: str | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        unpacker = Unpacker(folder, self.sandbox.container.disk_budget or DEFAULT_DISK_BYTES)
        try:
            await unpacker.fetch(self.sandbox.container.guest, source, name)
        except (FileError, WorkspaceError) as error:
            self.notes.append(f"{source} was not collected: {error}")
        self.notes += unpacker.notes

    async def collect(self, artifact: Artifact, folder: Path) -> None:
        source = posixpath.join(self.workdir, artifact.source)
        target = folder / ((artifact.destination or source).strip("/") or "root")
        # What was collected earlier may hold links. None leads out, but none is followed either.
        if any(path.is_symlink() or path.is_file() for path in target.parents if path.is_relative_to(folder)):
            return self.notes.append(f"{source} was not collected: a file stands in the way of {target}")
        await self.download(source, target.parent, target.name)
        for path in (
            sorted(target.rglob("*"), reverse=True) if artifact.exclude and not target.is_symlink() else ()
        ):
            if any(
                fnmatch(text, pattern)
                for pattern in artifact.exclude
                for text in (path.name, str(path.relative_to(target)))
            ):
                with suppress(FileNotFoundError):
                    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    async def wait_until_healthy(
        self, check: Healthcheck, user: str, env: Mapping[str, str], log: Path
    ) -> None:
        grace_ends, failures = trio.current_time() + check.start_period_sec, 0
        while (await self.run(in_shell(check.command), user, env, check.timeout_sec, log)).code:
            is_starting = trio.current_time() < grace_ends
            failures += not is_starting
            if failures >= max(check.retries, 1):
                raise SetupError(f"the health check `{check.command}` failed {failures} times: see setup.log")
            await trio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


def _read_only(mode: int, path: str) -> int:
    """Root must still be able to delete it."""
    return 0o755 if stat.S_ISDIR(mode) else 0o555 if mode & 0o100 or path.endswith(".sh") else 0o444


def _open_to_all(mode: int, path: str) -> int:
    return 0o777 if stat.S_ISDIR(mode) or mode & 0o100 else 0o666
