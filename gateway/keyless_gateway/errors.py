"""The gateway's errors, and how they are described without quoting any traffic."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keyless_gateway import limits
from keyless_policies.decide import Decision, deny
from keyless_policies.errors import KeylessError
from keyless_policies.reasons import Reason


class SecretError(KeylessError):
    """A secret's value is missing or cannot be used."""


class AuditError(KeylessError):
    """The audit log cannot be written or read."""


class Refusal(Exception):
    """Stops an exchange. The sandbox is told why, if its response has not begun."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.message)
        self.decision = decision


class Broken(Exception):
    """The other end of a connection went away, or stopped making sense."""


class StaleGrant(Exception):
    """A bug of ours: a value was asked for with no current grant for it."""


def refusal(reason: Reason, message: str, rule: str | None = None, status: int | None = None) -> Refusal:
    return Refusal(deny(reason, message, rule, status))


def body_too_large(most: int = limits.BODY_BYTES) -> Refusal:
    message = f"A body that has to be read or signed may have at most {most // limits.MIB} MiB."
    return refusal(Reason.LIMIT_REACHED, message, status=413)


def fault(error: BaseException) -> Decision:
    """The verdict after a bug of ours. The error's own message is left out, as it may hold a real value."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    return deny(Reason.INTERNAL_ERROR, f"The gateway failed with {type(error).__name__} at {place}.")


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raise the first error of a nursery as itself, so that callers can catch it by type."""
    try:
        yield
    except BaseExceptionGroup as group:
        first: BaseException = group.subgroup(Exception) or group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__
