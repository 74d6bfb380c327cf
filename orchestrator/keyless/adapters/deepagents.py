"""A LangChain deepagents backend: `create_deep_agent(backend=KeylessBackend(box))`."""

from uuid import uuid4

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

import keyless

# Models write for bash. One pipe keeps the two streams in their order.
_SHELL = 'exec 2>&1; command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'
_ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class KeylessBackend(BaseSandbox):
    def __init__(self, box: "keyless.SandboxHandle", *, timeout: int = 30 * 60) -> None:
        """The caller starts and closes the sandbox. `timeout` is for commands that name none."""
        self._box = box
        self._timeout = timeout
        self._id = box.id if isinstance(box, keyless.Sandbox) else str(uuid4())

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        try:
            result = self._box.exec(["/bin/sh", "-c", _SHELL, "keyless", command], timeout=seconds or None)
        except (keyless.ExecError, keyless.UsageError) as error:
            return ExecuteResponse(str(error), 126)
        ending = {
            "timeout": f"\nThe command timed out after {seconds} s.",
            "oom": "\nThe command ran out of memory.",
        }
        output = result.stdout.decode(errors="replace") + ending.get(result.outcome, "")
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._box.write_file(_absolute(path), content)
        except OSError as error:
            return FileUploadResponse(path, error=_describe(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self._box.read_file(_absolute(path)))
        except OSError as error:
            return FileDownloadResponse(path, error=_describe(error))


def _absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise NotADirectoryError
    return path


def _describe(error: OSError) -> str:
    return next((name for kind, name in _ERRORS.items() if isinstance(error, kind)), str(error))
