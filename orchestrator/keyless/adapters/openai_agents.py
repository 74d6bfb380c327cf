"""A sandbox client for the OpenAI Agents SDK."""

import io
import uuid
from pathlib import Path
from typing import Any, Literal, Unpack

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import validate_tar_bytes

import keyless
from keyless.library.operations import MAX_FILE_BYTES
from keyless.library.options import Options, PolicyLike

type _User = str | User | None


class KeylessOptions(BaseSandboxClientOptions):
    type: Literal["keyless"] = "keyless"
    exposed_ports: tuple[int, ...] = ()


class KeylessState(SandboxSessionState):
    """It holds no policy, so a stored state cannot choose where secrets go."""

    type: Literal["keyless"] = "keyless"


class KeylessSession(BaseSandboxSession):
    def __init__(self, state: SandboxSessionState, policy: PolicyLike, options: Options) -> None:
        self.state = state
        self.box: keyless.AsyncSandbox | None = None
        self._policy, self._options = policy, options
        self._env: dict[str, str] = {}

    async def _ensure_backend_started(self) -> None:
        if not self.box:
            self.box = await keyless.AsyncSandbox(self._policy, **self._options).start()
            self.state.workspace_root_ready = False
            self._env = await self.state.manifest.environment.resolve()

    async def _prepare_backend_workspace(self) -> None:
        if (done := await self._started().exec(["mkdir", "-p", root := self.state.manifest.root])).exit_code:
            raise keyless.SetupError(
                f"the manifest's root cannot be {root}: {done.stderr.decode()}Leave it at /workspace"
            )

    async def _shutdown_backend(self) -> None:
        box, self.box = self.box, None
        if box:
            await box.close()

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def running(self) -> bool:
        try:
            return bool(self.box and await self.box.exec(["true"]))
        except keyless.SandboxLost:
            return False

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: _User = None,
    ) -> ExecResult:
        """The SDK would use sudo for another user, and a login shell, which forgets the PATH."""
        words = self._prepare_exec_command(
            *command, shell=["sh", "-c"] if shell is True else shell, user=None
        )
        return await self._exec_internal(*words, timeout=timeout, user=user)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: _User = None
    ) -> ExecResult:
        done = await self._started().exec(
            list(map(str, command)),
            timeout=timeout or None,
            cwd=self.state.manifest.root,
            env=self._env,
            user=_name_of(user),
        )
        if done.outcome == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        return ExecResult(stdout=done.stdout, stderr=done.stderr, exit_code=done.exit_code)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        return ExposedPortEndpoint(host="127.0.0.1", port=await self._started().publish(port, 0))

    async def read(self, path: Path, *, user: _User = None) -> io.IOBase:
        try:
            return io.BytesIO(
                await self._started().read_file(await self._validate_path_access(path), user=_name_of(user))
            )
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: _User = None) -> None:
        content, place = (
            coerce_write_payload(path=path, data=data).stream.read(),
            await self._validate_path_access(path, for_write=True),
        )
        try:
            await self._started().write_file(place, content, user=_name_of(user))
        except OSError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        root = self.state.manifest.root
        done = await self._started().exec(
            ["tar", *workspace_tar_exclude_args(self), "-C", root, "-cf", "-", "."],
            max_output=MAX_FILE_BYTES,
        )
        if done.exit_code > 1 or done.truncated:
            why = "it is over 256 MiB" if done.truncated else done.stderr.decode(errors="replace")
            raise errors.WorkspaceArchiveReadError(path=Path(root), context={"reason": why})
        return io.BytesIO(done.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """By a file, so that real values in it become placeholders."""
        validate_tar_bytes(archive := data.read())
        root, file = self.state.manifest.root, f"/tmp/{uuid.uuid4()}.tar"
        await self._started().write_file(file, archive)
        script = 'tar -C "$0" --no-same-owner -xf - <"$1" && rm "$1"'
        if (done := await self._started().exec(["sh", "-c", script, root, file])).exit_code:
            raise errors.WorkspaceArchiveWriteError(
                path=Path(root), context={"reason": done.stderr.decode(errors="replace")}
            )

    def _started(self) -> "keyless.AsyncSandbox":
        if not self.box:
            raise keyless.UsageError(
                "the session is not running: use it in an `async with` block, or call start()"
            )
        return self.box


class KeylessClient(BaseSandboxClient[KeylessOptions | None]):
    """It takes what `keyless.Sandbox` does. A resumed session is a fresh sandbox with the last snapshot."""

    backend_id = "keyless"
    supports_default_options = True

    def __init__(self, policy: PolicyLike = None, **options: Unpack[Options]) -> None:
        self._policy, self._options = policy, Options(quiet=True) | options

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: KeylessOptions | None = None,
    ) -> SandboxSession:
        number, manifest = uuid.uuid4(), self._validate_manifest_for_create(manifest or Manifest())
        ports = options.exposed_ports if options else ()
        return await self.resume(
            KeylessState(
                session_id=number,
                manifest=manifest,
                snapshot=resolve_snapshot(snapshot, str(number)),
                exposed_ports=ports,
            )
        )

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        state.assert_path_grants_rebound()
        return self._wrap_session(KeylessSession(state, self._policy, self._options))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, Any]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, KeylessState)


def _name_of(user: _User) -> str | None:
    return user.name if isinstance(user, User) else user
