"""The program inside a sandbox, and its client. The host trusts nothing that it says."""
