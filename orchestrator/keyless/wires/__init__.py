"""How a sandbox's connections reach the gateway."""
