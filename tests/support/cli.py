"""Runs the real command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

KEYLESS = str(Path(sys.executable).with_name("keyless"))
# A child's peak starts from that of the process that forked it, so a small one stands in between.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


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


def own_mounts():
    """A wrapper under which a command may mount, unseen by others."""
    return ["unshare", "--mount", *(["--map-current-user", "--keep-caps"] if os.getuid() else [])]


def with_small_disk(disk, size, copy):
    """A wrapper under which the folder has that size. Its file `log` is copied out at the end."""
    script = f'mount -t tmpfs -o size={size} tmpfs {disk} && "$@"; cp {disk}/log {copy}'
    return [*own_mounts(), "sh", "-c", script, "-"]


def output_and_peak(*args):
    """The command's output, and its peak memory in bytes."""
    output, _, kibibytes = (
        keyless(*args, wrapper=[sys.executable, "-c", _PEAK]).stdout.rstrip().rpartition("\n")
    )
    return output, int(kibibytes) * 1024
