"""Sandboxes with a name and a lasting workspace, which any process of the user's can reach."""
