"""Runs inside containers, on a trimmed Python 3.11 or newer. So it imports only itself and the standard library."""
