"""The orchestrator's errors."""

import errno
import os

from keyless_policies.errors import KeylessError


class UsageError(KeylessError):
    """An option or a setting is not valid."""


class EngineError(KeylessError):
    """The container engine is missing, refused something, or cannot keep a promise."""


class BuildError(EngineError):
    """An image could not be fetched or built."""


class ExecError(KeylessError):
    """A command could not be started."""


class SandboxLost(KeylessError):
    """The sandbox's container is gone."""


class SetupError(KeylessError):
    """A set-up command failed."""


class WorkspaceError(KeylessError):
    """A folder cannot be mounted or copied, or doing so would undo a promise."""


class DiskError(KeylessError):
    """One of keyless's own files cannot be written, as when its disk is full."""


class NotAccepted(KeylessError):
    """A sandbox could have changed this policy, and the user has not seen the difference."""


class SandboxConflict(KeylessError):
    """A sandbox with this id is running with another policy or other options."""


class FileError(KeylessError, OSError):
    """A file in the sandbox cannot be read, written or listed."""


class FileNotFound(FileError, FileNotFoundError):
    pass


class PermissionDenied(FileError, PermissionError):
    pass


class IsADirectory(FileError, IsADirectoryError):
    pass


class NotADirectory(FileError, NotADirectoryError):
    pass


class FileTooLarge(FileError):
    pass


class TaskError(KeylessError):
    """An evaluation task is not valid, or asks for what keyless does not do."""


_FILE_ERRORS: dict[int, type[FileError]] = {
    errno.ENOENT: FileNotFound,
    errno.EISDIR: IsADirectory,
    errno.ENOTDIR: NotADirectory,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), PermissionDenied),
}


def file_error(number: int, path: str, cause: str = "") -> FileError:
    return _FILE_ERRORS.get(number, FileError)(number, cause or os.strerror(number), path)


def too_large(path: str, limit: int) -> FileTooLarge:
    return FileTooLarge(errno.EFBIG, f"over the limit of {limit} bytes, so copy it instead", path)
