"""Run untrusted code in containers that never hold a real key."""

from importlib import import_module
from typing import TYPE_CHECKING

from keyless.spec.ask import Ask
from keyless.spec.errors import (
    BuildError,
    DiskError,
    EngineError,
    ExecError,
    FileError,
    FileTooLarge,
    NotAccepted,
    SandboxConflict,
    SandboxLost,
    SetupError,
    UsageError,
    WorkspaceError,
)
from keyless_policies.errors import KeylessError, PolicyError

if TYPE_CHECKING:
    from keyless.library.handles import AsyncSandboxHandle, SandboxHandle
    from keyless.library.operations import ExecResult, Output
    from keyless.library.provider import ContainerProvider, Provider
    from keyless.library.sandboxes import AsyncSandbox, Sandbox
    from keyless_gateway import AuditError, SecretError

__all__ = [
    "Ask",
    "AsyncSandbox",
    "AsyncSandboxHandle",
    "AuditError",
    "BuildError",
    "ContainerProvider",
    "DiskError",
    "EngineError",
    "ExecError",
    "ExecResult",
    "FileError",
    "FileTooLarge",
    "KeylessError",
    "NotAccepted",
    "Output",
    "PolicyError",
    "Provider",
    "Sandbox",
    "SandboxConflict",
    "SandboxHandle",
    "SandboxLost",
    "SecretError",
    "SetupError",
    "UsageError",
    "WorkspaceError",
]

_LATE_MODULES = (
    "keyless_gateway",
    "keyless.library.operations",
    "keyless.library.handles",
    "keyless.library.sandboxes",
    "keyless.library.provider",
)


def __getattr__(name: str) -> object:
    """The command line starts here too, and most of its commands need neither docker nor mitmproxy."""
    for module in map(import_module, _LATE_MODULES if name in __all__ else ()):
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module 'keyless' has no attribute {name!r}")
