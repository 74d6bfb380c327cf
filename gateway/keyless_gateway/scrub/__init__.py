"""Takes real values out of whatever comes back. No I/O."""
