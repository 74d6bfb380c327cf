"""A log in other tools' formats."""
