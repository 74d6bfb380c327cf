"""An error as data, to be raised again in another process."""

from typing import Any

from keyless.spec import errors
from keyless_gateway import AuditError, SecretError
from keyless_policies.errors import KeylessError, PolicyError

_KINDS = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), AuditError, SecretError, PolicyError)
    if isinstance(kind, type) and issubclass(kind, KeylessError)
}


def describe_error(error: KeylessError) -> dict[str, Any]:
    arguments = [error.errno, error.strerror, error.filename] if isinstance(error, OSError) else [str(error)]
    return {"error": type(error).__name__, "arguments": arguments}


def raise_if_error(answer: dict[str, Any]) -> None:
    if "error" in answer:
        raise _KINDS.get(answer["error"], KeylessError)(*answer["arguments"])
