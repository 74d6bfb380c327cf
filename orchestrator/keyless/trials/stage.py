"""A trial's sandbox, in the terms that a task uses: its users, its folders and its scripts."""

import math
import posixpath
import shutil
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import trio

from keyless.backends.seam import DEFAULT_DISK_BYTES
from keyless.guest.container import Container
from keyless.sandbox.live import LiveSandbox
from keyless.spec.command import USUAL_PATH, Capture, Command, Exit
from keyless.spec.errors import ExecError, FileError, SetupError, WorkspaceError
from keyless.spec.furniture import ROOT
from keyless.trials.config import MAIN, Artifact, Healthcheck, Hook
from keyless.trials.environment import Environment
from keyless.workspaces.packing import Packer
from keyless.workspaces.unpacking import Unpacker

LOG_BYTES = 64 * 1024**2
# A script with no #! line is bash's, where there is one.
_SHELL = 'exec "$(command -v bash || echo /bin/sh)" -c "$@"'
_VERIFIERS_HOME, _USER_SITE = "/verifier-home", "/.local/lib"
_HOMES_ENTRIES = """home=${1:-$HOME}
    for path in "$home"/.[!.]* "$home"/* "$home/.local/lib"; do [ "$home" = / ] || [ ! -e "$path" ] || echo "$path"; done"""
# Those into which this user could put no program.
_CLOSED_FOLDERS = """for folder; do
    case $folder in /*) ;; *) continue; esac
    above=$folder; while [ "$above" ] && ! [ -w "$above" ] && ! [ -O "$above" ]; do above=${above%/*}; done
    [ "$above" ] || echo "$folder"
done"""


def in_shell(script: str) -> list[str]:
    return ["/bin/sh", "-c", _SHELL, "keyless", script]


class Stage:
    def __init__(
        self, sandbox: LiveSandbox, hardened: bool, private: Collection[Path], notes: list[str]
    ) -> None:
        self.sandbox = sandbox
        self.notes = notes
        self.workdir = sandbox.workdir
        self._hardened = hardened
        self._private = private
        self.unseen: list[str] = []  # what was added to a home folder, and the verifier's lacks
        self._given: list[str] = []  # those of our folders that the image has
        self._homes: dict[str, list[str]] = {}  # what each user's had at first
        self._path = sandbox.image.env.get("PATH", USUAL_PATH)  # the verifier's

    def user(self, wanted: str | int | None) -> str:
        if self._hardened:
            return str(self.sandbox.mounts.user)
        return str(self.sandbox.usual_user or ROOT) if wanted is None else str(wanted)

    def container_of(self, service: str | None) -> Container:
        return self.sandbox.service(service).container if service else self.sandbox.container

    async def run(
        self,
        argv: Sequence[str],
        user: str | None,
        env: Mapping[str, str],
        timeout: float,
        log: Path,
        **more: Any,
    ) -> Exit:
        async def write(data: bytes) -> None:
            if file.tell() < LOG_BYTES:
                file.write(
                    data if file.tell() + len(data) < LOG_BYTES else data + b"\n[the rest is left out]\n"
                )

        home = not (self._hardened or more.get("service")) and self.sandbox.image.env.get("HOME")
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            env = {"HOME": home, **env} if home else env
            command = Command(argv, user, None, env, timeout if timeout < math.inf else None, **more)
            return await self.sandbox.process(command).run(None, write, write)

    async def run_hook(self, hook: Hook, env: Mapping[str, str], log: Path) -> None:
        service = None if hook.service == MAIN else hook.service
        user = (None if hook.user is None else str(hook.user)) if service else self.user(hook.user)
        if self._hardened and user and not service:
            env = {**await self.verifiers_variables(user), **env}
        if code := (
            await self.run(in_shell(hook.command), user, env, hook.timeout_sec, log, service=service)
        ).code:
            self.notes.append(f"a collect hook in {hook.service} exited with {code}: see collect.log")

    async def as_root(self, script: str, *arguments: str) -> None:
        await self._output_of("0", script, *arguments)

    async def verifiers_variables(self, user: str) -> dict[str, str]:
        """Its home is new. It has links to what the image gave its user, so that tools and caches there still work."""
        if not self.sandbox.image.name:
            return {}
        await self.renew(_VERIFIERS_HOME)
        if self._hardened:
            return {
                "HOME": _VERIFIERS_HOME,
                "NPM_CONFIG_PREFIX": f"{_VERIFIERS_HOME}/.local",
                "PATH": self._path,
            }
        if user not in self._homes:
            return {"HOME": _VERIFIERS_HOME}
        before, now = self._homes[user], await self._entries_of_home(user)
        self.unseen = [each for each in now if each not in before and not each.endswith(_USER_SITE)]
        is_planted = any(each.endswith(_USER_SITE) and each not in before for each in now)
        if links := [each for each in before if not each.endswith(_USER_SITE)]:
            await self._output_of(user, 'cd "$1"; shift; ln -s "$@" .', _VERIFIERS_HOME, *links)
        return {"HOME": _VERIFIERS_HOME, **({"PYTHONNOUSERSITE": "1"} if is_planted else {})}

    async def note_home(self, user: str) -> None:
        """Before the agent can add to it."""
        if self.sandbox.image.name and not self._hardened and user not in self._homes:
            with suppress(ExecError):  # a step may make that user
                self._homes[user] = await self._entries_of_home(user)

    def could_run(self, user: str) -> bool:
        """Whether a command of that user's ran before the agent did."""
        return self._hardened or user in self._homes

    async def clear(self, folder: str) -> bool:
        """False if it is the image's own, and so stays."""
        if folder not in self._given:
            await self.as_root('rm -rf "$1"', folder)
        return folder not in self._given

    async def _entries_of_home(self, user: str) -> list[str]:
        return (
            await self._output_of(user, _HOMES_ENTRIES, self.sandbox.image.env.get("HOME", ""))
        ).splitlines()

    async def _output_of(self, user: str, script: str, *arguments: str) -> str:
        output = Capture(100_000, keep_end=True)
        command = Command(
            ["/bin/sh", "-ec", script, "keyless", *arguments],
            user,
            "/",
            {"PATH": f"{USUAL_PATH}:{self._path}"},
            300,
        )
        if (await self.sandbox.process(command).run(None, output, output)).code:
            raise SetupError(f"the sandbox could not be prepared: {output.text[-1000:]}")
        return output.text

    async def prepare(self, environment: Environment) -> None:
        logs = "mkdir -p /logs/agent /logs/verifier /logs/artifacts; chmod 777 /logs/agent /logs/verifier /logs/artifacts"
        # Podman's / has no write bit, which stops a root without capabilities.
        await self.as_root(f'[ -w / ] || chmod u+w /; {logs}; mkdir -p "$1"', self.workdir)
        if self.sandbox.image.name:
            self._given = (await self._output_of("0", "ls -d /tests /task 2>/dev/null || :")).split()
        if environment.is_uploaded:
            await (
                self.upload(environment.folder, self.workdir, writable=True)
                if self._hardened
                else self.put(environment.folder, self.workdir)
            )
        if self._hardened:
            self._path = ":".join(
                (await self._output_of(self.user(None), _CLOSED_FOLDERS, *self._path.split(":"))).splitlines()
            )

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

    async def put(self, source: Path, folder: str, name: str = "") -> None:
        """With its own modes. With no name, a folder's content."""
        packer = Packer(self.sandbox.session.redactor, self._private)
        await self.sandbox.container.guest.put_tree(folder, packer.pack(source.resolve(), name))

    async def put_artifacts(
        self, artifacts: Sequence[Artifact], folder: Path, workdir: str, user: str
    ) -> None:
        """Each goes where it was collected from, and is that user's."""
        places = {
            _collected_at(each, folder, workdir): posixpath.join(workdir, each.source) for each in artifacts
        }
        if folder.is_dir():
            await self.upload(folder, "/logs/artifacts", places, writable=True)
        for path, source in places.items():
            if path.exists() and not any(
                each.is_symlink() for each in (path, *path.parents) if each.is_relative_to(folder)
            ):
                parent, name = posixpath.split(source := source.rstrip("/"))
                opening = 'mkdir -p "$2"; chmod 777 "$2"; ' * self._hardened  # root has no capability there
                await self.as_root(f'({opening}rm -rf "$1") 2>/dev/null || :', source, parent)
                await self.put(path, parent, name)
                if not self._hardened:
                    await self.as_root('chown -hR "$1" "$2"', user, source)

    async def fetch(
        self, source: str, folder: Path, name: str | None = None, service: str | None = None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        container = self.container_of(service)
        unpacker = Unpacker(folder, container.disk_budget or DEFAULT_DISK_BYTES, notes=self.notes)
        await unpacker.fetch(
            await container.guest_of("0") if service not in (None, MAIN) else container.guest, source, name
        )

    async def download(
        self, source: str, folder: Path, name: str | None = None, service: str | None = None
    ) -> None:
        try:
            await self.fetch(source, folder, name, service)
        except (FileError, WorkspaceError) as error:
            self.notes.append(f"{source} was not collected: {error}")

    async def collect(self, artifact: Artifact, folder: Path) -> None:
        source = posixpath.join(self.workdir, artifact.source)
        target = _collected_at(artifact, folder, self.workdir)
        # What was collected earlier may hold links. None leads out, but none is followed either.
        if any(path.is_symlink() or path.is_file() for path in target.parents if path.is_relative_to(folder)):
            return self.notes.append(f"{source} was not collected: a file stands in the way of {target}")
        remove(target)  # or the agent could put its own there, by /logs/artifacts
        await self.download(source, target.parent, target.name, artifact.service)
        for path in (
            sorted(target.rglob("*"), reverse=True) if artifact.exclude and not target.is_symlink() else ()
        ):
            if any(
                fnmatch(text, pattern)
                for pattern in artifact.exclude
                for text in (path.name, str(path.relative_to(target)))
            ):
                remove(path)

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


def remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _collected_at(artifact: Artifact, folder: Path, workdir: str) -> Path:
    return folder / ((artifact.destination or posixpath.join(workdir, artifact.source)).strip("/") or "root")


def _read_only(mode: int, path: str) -> int:
    """Root must still be able to delete it."""
    return 0o755 if stat.S_ISDIR(mode) else 0o555 if mode & 0o100 or path.endswith(".sh") else 0o444


def _open_to_all(mode: int, path: str) -> int:
    return 0o777 if stat.S_ISDIR(mode) or mode & 0o100 else 0o666
