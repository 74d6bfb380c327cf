"""The root of every keyless error. It lives here because every other package may import this one."""


class KeylessError(Exception):
    """Something keyless could not do. The message names the cause and the fix."""


class PolicyError(KeylessError):
    """A policy, or a flag that stands for part of one, is not valid."""
