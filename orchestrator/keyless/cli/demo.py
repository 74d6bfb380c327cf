"""`keyless demo`."""


def demo() -> None:
    """Watch a sandbox use a key that it cannot read. Needs no account and no internet."""
    import trio

    from keyless.demo.tour import tour

    trio.run(tour)
