"""A request's verdict, from one snapshot and what is known of the request. No I/O, and no real value."""
