"""A loaded policy as plain data, to send to another process or to compare."""

from functools import cache
from typing import Any

from pydantic import TypeAdapter

from keyless_policies.model import Policy


@cache
def _adapter() -> TypeAdapter[Policy]:
    return TypeAdapter(Policy)


def to_data(policy: Policy) -> Any:
    return _adapter().dump_python(policy, mode="json")


def from_data(data: object) -> Policy:
    return _adapter().validate_python(data)


def same_rules(one: Policy, other: Policy) -> bool:
    """Whether they decide alike and read the same secrets, wherever each was written down."""
    return _rules(one) == _rules(other)


def _rules(policy: Policy) -> object:
    rules = (
        frozenset(policy.allow),
        frozenset(policy.deny),
        frozenset(policy.ask),
        frozenset(policy.registries),
    )
    return policy.mode, rules, dict(policy.secrets), policy.upstream
