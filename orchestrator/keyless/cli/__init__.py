"""The command line. Commands import docker and mitmproxy only when they need them, which takes time."""

import gc
import os
import sys

_ALLOCATIONS_BETWEEN_COLLECTIONS = (
    50_000  # with the usual 700, collecting is a tenth of the time spent importing
)


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every package's metadata
    from keyless.cli.app import make_app

    try:
        make_app("".join(sys.argv[1:2]))(prog_name="keyless")
    except BrokenPipeError:  # as in `keyless log | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
