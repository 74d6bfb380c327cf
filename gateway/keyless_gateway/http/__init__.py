"""Carries HTTP exchanges between a sandbox and its upstreams."""
