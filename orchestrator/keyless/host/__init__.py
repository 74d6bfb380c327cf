"""The machine that keyless runs on: its files, terminal, package registries and logs."""
