"""The unsafe-local backend: commands run on the host, with the gateway as their proxy."""
