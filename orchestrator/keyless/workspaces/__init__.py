"""The host's files in a sandbox: mounts, copies, and policies that a sandbox could have changed."""
