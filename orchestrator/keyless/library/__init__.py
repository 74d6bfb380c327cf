"""The Python API. Sandboxes live on one trio thread, which callers reach from any thread or event loop."""
