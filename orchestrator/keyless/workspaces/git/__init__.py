"""A sandbox has a git directory of its own. Commits cross as packs that git checks, and refs by three-way rules."""
