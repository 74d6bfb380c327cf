"""A sandbox's companions: reading what is asked for, and running it."""
