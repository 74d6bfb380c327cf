"""The unsafe-local backend: the guest runs on the host, with the gateway as its proxy."""
