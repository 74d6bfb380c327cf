"""The audit log. Nothing here imports mitmproxy, so reading a log starts quickly."""
