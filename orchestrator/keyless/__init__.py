"""Run untrusted code in containers that never hold a real key."""

from keyless_policies.errors import KeylessError

__all__ = ["KeylessError"]
