"""A sandbox's certificate authority, its leaf certificates, and the files that make clients trust it."""
