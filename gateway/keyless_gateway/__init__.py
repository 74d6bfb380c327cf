"""The gateway: a sandbox's only way out. It decides, records, swaps and scrubs, and knows no containers."""
