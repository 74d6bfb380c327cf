"""Coding agents, each defined by a YAML file."""
