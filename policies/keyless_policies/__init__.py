"""The policy language: loading, canonical names and decisions. It does no network I/O."""
