"""Runs evaluation tasks in Harbor's format: an agent, then a verifier, each with its own network."""
