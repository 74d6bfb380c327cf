"""Runs the real command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

KEYLESS = str(Path(sys.executable).with_name("keyless"))


def keyless(*args, env=None, code=0, text=True, wrapper=(), **options):
    """Fails unless it exits with `code`."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [*wrapper, KEYLESS, *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=text,
        timeout=280,
        **options,
    )
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def json_lines(*args, **options):
    return [json.loads(line) for line in keyless(*args, **options).stdout.splitlines()]


def last_rows():
    return [row for row in json_lines("log", "--json") if row["kind"] != "dns"]
