"""`keyless demo`."""


def demo() -> None:
    """Watch a sandbox use a key that it cannot read. Needs no account and no internet."""
    import trio

    from keyless.cli.table import print_table
    from keyless.demo.tour import tour
    from keyless_gateway import read_rows

    print_table(read_rows(trio.run(tour)))
