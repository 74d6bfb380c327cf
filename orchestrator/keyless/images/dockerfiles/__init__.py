"""Builds Dockerfiles. No engine's own builder can put each step behind the gateway, so these run them one by one."""
