"""A running sandbox: its containers, its commands and its files."""
