"""A tour of the promises, against an API that runs inside this process."""
