"""Talks to the container engine."""
