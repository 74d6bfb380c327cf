"""Builds and caches the images that sandboxes and sidecars run."""
