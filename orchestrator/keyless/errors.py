"""The orchestrator's errors."""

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
