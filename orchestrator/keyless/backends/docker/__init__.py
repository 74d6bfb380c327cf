"""Docker, and Podman as a dialect of it."""
