"""Real values: reading them, making their placeholders, and swapping one for the other."""
