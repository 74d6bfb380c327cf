"""What a caller can ask of a sandbox. Each is written once, and wrapped for blocking and async callers."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import trio

from keyless.library.hosting import Hosted
from keyless.library.options import PolicyLike, as_policy, published
from keyless.sandbox.calls import SandboxCalls
from keyless.spec.command import Capture, Command, Exit, Outcome, Sink, chunks_of, shell
from keyless.spec.errors import UsageError, too_large
from keyless_gateway import Row

MAX_OUTPUT_BYTES = 16 * 1024**2
MAX_FILE_BYTES = 256 * 1024**2

type Place = str | os.PathLike[str]


@dataclass(frozen=True)
class ExecResult:
    exit_code: int
    stdout: bytes
    stderr: bytes
    outcome: Outcome
    truncated: bool = False


@dataclass(frozen=True)
class Output:
    stream: Literal["stdout", "stderr"]
    data: bytes


class Operations:
    def __init__(self, sandbox: SandboxCalls | None = None) -> None:
        self.sandbox = sandbox

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = None,
        input: bytes | str | None = None,
        cwd: Place | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        max_output: int = MAX_OUTPUT_BYTES,
        service: str | None = None,
    ) -> ExecResult:
        """Run a program, or text as a shell script. Each stream keeps its first `max_output` bytes."""
        stdout, stderr = Capture(max_output), Capture(max_output)
        ending = await self._runner(command, timeout, input, cwd, env, user, service)(stdout, stderr)
        truncated = stdout.truncated or stderr.truncated
        return ExecResult(ending.code, bytes(stdout.data), bytes(stderr.data), ending.outcome, truncated)

    def stream(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = None,
        input: bytes | str | None = None,
        cwd: Place | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> "Outputs":
        """Like `exec`, with the output as it comes. Leaving the `with` block early ends the command."""
        return Outputs(self._runner(command, timeout, input, cwd, env, user, service))

    async def read_file(self, path: Place, *, user: str | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        """A relative path starts at /workspace."""
        return await self._started().read_file(os.fspath(path), user, min(limit, MAX_FILE_BYTES))

    async def write_file(self, path: Place, content: bytes | str, *, user: str | None = None) -> None:
        """Missing folders are made. Real values in the content become placeholders."""
        if len(data := _as_bytes(content)) > MAX_FILE_BYTES:
            raise too_large(os.fspath(path), MAX_FILE_BYTES)
        await self._started().write_file(os.fspath(path), data, user)

    async def list_dir(self, path: Place = ".", *, user: str | None = None) -> list[str]:
        """The names in a folder, sorted."""
        return await self._started().list_dir(os.fspath(path), user)

    async def copy_in(self, source: Place, destination: Place = ".") -> None:
        """Copy a file or folder from the host, as `cp -r` would. Real values become placeholders."""
        await self._started().copy_in(_on_host(source), os.fspath(destination))

    async def copy_out(self, source: Place, destination: Place) -> list[str]:
        """Copy to the host, as `cp -r` would. Returns a note on each file that was left out or set aside."""
        return await self._started().copy_out(os.fspath(source), _on_host(destination))

    async def set_policy(self, policy: PolicyLike, *, phase: str | None = None) -> None:
        """Replace the policy, and close whatever is open that the new one forbids."""
        loaded = await trio.to_thread.run_sync(as_policy, policy)
        await self._started().set_policy(loaded, phase and phase.lower())

    async def publish(self, port: int, host_port: int | None = None) -> int:
        """Open one of its ports on the host's loopback. Returns the host's port: the same, if that is free."""
        wanted = published({"port": port, "host_port": host_port}, "publish()")
        return await self._started().publish(wanted.port, wanted.host_port)

    async def agent_command(self, prompt: str, *, resume: bool | None = None) -> list[str]:
        """The command that gives its agent this prompt, for `exec` or `stream`."""
        argv, _ = await self._started().agent_command(prompt, {} if resume is None else {"resume": resume})
        if not argv:
            raise UsageError("the sandbox has no agent: start it with agent=")
        return argv

    async def egress(self) -> list[Row]:
        """The audit rows so far."""
        return await self._started().egress()

    def _started(self) -> SandboxCalls:
        if self.sandbox is None:
            raise UsageError("the sandbox has not been started: use it in a `with` block, or call start()")
        return self.sandbox

    def _runner(
        self,
        command: str | Sequence[str],
        timeout: float | None,
        stdin: bytes | str | None,
        cwd: Place | None,
        env: Mapping[str, str] | None,
        user: str | None,
        service: str | None,
    ) -> Callable[[Sink, Sink], Awaitable[Exit]]:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError("a time-out is a number of seconds above zero, or None")
        variables = {name: str(value) for name, value in (env or {}).items()}
        wanted = Command(
            shell(command),
            user and str(user),
            (cwd and os.fspath(cwd)) or None,
            variables,
            timeout,
            service=service,
        )

        async def run(stdout: Sink, stderr: Sink) -> Exit:
            source = None if stdin is None else chunks_of(_as_bytes(stdin))
            return await self._started().process(wanted).run(source, stdout, stderr)

        return run


class Outputs:
    """A running command's output. The command waits for as long as its reader does."""

    def __init__(self, run: Callable[[Sink, Sink], Awaitable[Exit]]) -> None:
        self.ending: Exit | None = None
        self._run = run
        self._hosted: Hosted[trio.MemoryReceiveChannel[Output]] = Hosted(self._serve)
        self._outputs: trio.MemoryReceiveChannel[Output] | None = None

    async def start(self) -> None:
        self._outputs = await self._hosted.start()

    async def next(self) -> Output | None:
        if not self._outputs:
            raise UsageError("use a stream in a `with` block, so that its command cannot be left running")
        try:
            return await self._outputs.receive()
        except trio.EndOfChannel:
            await self._hosted.close()
            return None

    async def close(self) -> None:
        await self._hosted.close()

    async def _serve(self, ready: Callable[[trio.MemoryReceiveChannel[Output]], None]) -> None:
        async def send(stream: Literal["stdout", "stderr"], data: bytes) -> None:
            await sender.send(Output(stream, data))

        sender, receiver = trio.open_memory_channel[Output](1)
        with sender:
            ready(receiver)
            self.ending = await self._run(partial(send, "stdout"), partial(send, "stderr"))


def _as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else bytes(content)


def _on_host(path: Place) -> str:
    """Absolute, for an owner in another folder. A final slash or dot still means what it did."""
    return os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118
