"""A provider that needs no engine. Its files are in memory, and it runs no real program."""

import errno
import posixpath
import shlex
import threading
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trio

from keyless.library.handles import SandboxHandle
from keyless.library.operations import ExecResult
from keyless.library.options import PolicyLike, as_policy
from keyless.spec.command import TIMEOUT_CODE, Command, Exit, Process, Sink
from keyless.spec.errors import ExecError, SandboxConflict, SandboxLost, file_error, too_large
from keyless_gateway import Row, make_placeholder
from keyless_policies.model import Policy
from keyless_policies.options import WORKSPACE
from keyless_policies.transfer import same_rules

type Program = Callable[[Sequence[str], bytes], ExecResult]


class FakeProvider:
    """It knows cat, echo, false, printenv, pwd, sleep and true. Put any other in `programs`."""

    def __init__(self) -> None:
        self.programs: dict[str, Program] = {}  # called with the arguments and the input
        self.commands: list[tuple[str, list[str]]] = []  # the id and words of each that ran
        self._workspaces: dict[str, _Workspace] = {}
        self._running: dict[str, _FakeSandbox] = {}
        self._lock = threading.RLock()

    def acquire(self, id: str, policy: PolicyLike = None) -> SandboxHandle:
        loaded = as_policy(policy)
        with self._lock:
            workspace = self._workspaces.setdefault(id, _Workspace())
            sandbox = self._running.setdefault(id, _FakeSandbox(self, id, loaded, workspace))
        if not same_rules(sandbox.policy, loaded):
            raise SandboxConflict(
                f"the sandbox {id!r} is already running with another policy: release it first"
            )
        return SandboxHandle(sandbox)

    def release(self, id: str) -> None:
        with self._lock:
            if sandbox := self._running.pop(id, None):
                sandbox.stop()

    def destroy(self, id: str) -> None:
        with self._lock:
            self.release(id)
            self._workspaces.pop(id, None)

    def preflight(self) -> list[str]:
        return []


@dataclass
class _Workspace:
    files: dict[str, bytes] = field(default_factory=dict)
    placeholders: dict[str, str] = field(default_factory=dict)


@dataclass
class _FakeSandbox:
    provider: FakeProvider
    id: str
    policy: Policy
    workspace: _Workspace
    stopped: bool = False

    def stop(self) -> None:
        self.stopped, files = True, self.workspace.files
        self.workspace.files = {
            path: data for path, data in files.items() if path.startswith(f"{WORKSPACE}/")
        }

    @property
    def files(self) -> dict[str, bytes]:
        self.check_running()
        return self.workspace.files

    def check_running(self) -> None:
        if self.stopped:
            raise SandboxLost("the sandbox has been stopped")

    def process(self, command: Command) -> Process:
        return _FakeProcess(self, command)

    async def read_file(self, path: str, user: str | None, limit: int) -> bytes:
        if (content := self.files.get(self._file(path))) is None:
            raise file_error(errno.ENOENT, path)
        if len(content) > limit:
            raise too_large(path, limit)
        return content

    async def write_file(self, path: str, content: bytes, user: str | None) -> None:
        self.files[self._file(path)] = content

    async def list_dir(self, path: str, user: str | None) -> list[str]:
        if not self._is_folder(path):
            raise file_error(errno.ENOTDIR if _full(path) in self.files else errno.ENOENT, path)
        return sorted({name.split("/")[0] for name in self._below(path)})

    async def copy_in(self, source: str, destination: str) -> None:
        top = Path(source)
        if self._is_folder(destination) and not source.endswith("/."):
            destination = posixpath.join(destination, top.name)
        for path in filter(Path.is_file, [top, *top.rglob("*")]):
            self.files[_full(f"{destination}/{path.relative_to(top)}")] = path.read_bytes()

    async def copy_out(self, source: str, destination: str) -> list[str]:
        top = Path(destination)
        if top.is_dir() and posixpath.basename(source) != ".":
            top /= posixpath.basename(source)
        for name in self._below(source) if self._is_folder(source) else ["."]:
            content = await self.read_file(f"{source}/{name}", None, 2**62)
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_bytes(content)
        return []

    async def set_policy(self, policy: Policy, phase: str | None) -> None:
        self.check_running()
        self.policy = policy

    async def agent_command(self, prompt: str | None, choices: Mapping[str, Any]) -> tuple[list[str], str]:
        return [], ""

    async def publish(self, port: int, host_port: int | None) -> int:
        raise ExecError("a fake sandbox has no ports")

    async def egress(self) -> list[Row]:
        self.check_running()
        return []

    def _below(self, folder: str) -> list[str]:
        start = _full(folder).rstrip("/") + "/"
        return [path.removeprefix(start) for path in self.files if path.startswith(start)]

    def _is_folder(self, path: str) -> bool:
        return bool(self._below(path)) or _full(path) in (WORKSPACE, "/tmp")

    def _file(self, path: str) -> str:
        if self._is_folder(path):
            raise file_error(errno.EISDIR, path)
        return _full(path)


@dataclass
class _FakeProcess:
    sandbox: _FakeSandbox
    command: Command

    async def run(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        sandbox, argv = self.sandbox, list(self.command.argv)
        sandbox.check_running()
        argv = shlex.split(argv[2]) or ["true"] if argv[:2] == ["/bin/sh", "-c"] else argv
        sandbox.provider.commands.append((sandbox.id, argv))
        given = b"" if stdin is None else b"".join([chunk async for chunk in stdin])
        with trio.move_on_after(self.command.timeout or float("inf")):
            program = sandbox.provider.programs.get(argv[0])
            result = program(argv[1:], given) if program else await self._built_in(argv, given)
            for sink, data in ((stdout, result.stdout), (stderr, result.stderr)):
                if data:
                    await sink(data)
            return Exit(result.exit_code, result.outcome)
        return Exit(TIMEOUT_CODE, "timeout")

    async def signal(self, name: str) -> None:
        raise ExecError("a fake command takes no signals")

    async def resize(self, rows: int, columns: int) -> None:
        raise ExecError("a fake command has no terminal")

    async def _built_in(self, argv: list[str], given: bytes) -> ExecResult:
        sandbox, cwd = self.sandbox, _full(self.command.cwd or ".")
        placeholders = sandbox.workspace.placeholders
        for name in (name for secret in sandbox.policy.secrets.values() for name in secret.variables):
            placeholders.setdefault(name, make_placeholder(b"", 32).decode())
        env = {**placeholders, **self.command.env}
        code, output, complaint = 0, b"", ""
        match argv:
            case ["true" | "false" as word, *_]:
                code = int(word == "false")
            case ["echo", *words]:
                output = f"{' '.join(words)}\n".encode()
            case ["pwd"]:
                output = f"{cwd}\n".encode()
            case ["printenv", name]:
                code, output = (0, f"{env[name]}\n".encode()) if name in env else (1, b"")
            case ["sleep", seconds]:
                await trio.sleep(float(seconds))
            case ["cat", *paths]:
                try:
                    parts = [
                        await sandbox.read_file(posixpath.join(cwd, path), None, 2**62) for path in paths
                    ]
                    output = b"".join(parts) if paths else given
                except OSError as error:
                    code, complaint = 1, f"cat: {error.filename}: {error.strerror}\n"
            case _:
                code, complaint = 127, f"{argv[0]}: not found. Add it to the FakeProvider's `programs`\n"
        return ExecResult(code, output, complaint.encode(), "exited")


def _full(path: str) -> str:
    return posixpath.normpath(posixpath.join(WORKSPACE, path))
