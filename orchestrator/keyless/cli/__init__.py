"""The command line. Commands import docker and mitmproxy only when they need them, which takes time."""

import os
import sys

from keyless.cli.app import app


def main() -> None:
    try:
        app(prog_name="keyless")
    except BrokenPipeError:  # as in `keyless log | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
