"""What reading a large audit log costs."""

import subprocess
import sys
import time
from contextlib import closing

from keyless_gateway.audit.chain import public_pem
from tests.support.cli import KEYLESS
from tests.support.logs import SIGNER, add, log_at

SIZES = (250_000, 1_000_000)
# A child's peak starts from that of the process that forked it, so a small one stands in between.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(folder):
    """For each command: its seconds at each size, and its peak megabytes at the last."""
    (key := folder / "audit.pem").write_text(public_pem(SIGNER.public_key()))
    commands = {
        "log --denied": ["--denied"],
        "log summary": ["summary"],
        "log verify": ["verify", "--key", key],
    }
    found = {name: [] for name in commands}
    for size in SIZES:
        with closing(log_at(path := folder / f"log-{size}")) as log:
            for number in range(size):
                add(
                    log,
                    f"h{number % 1000}.test",
                    "allowed_by_rule" if number % 10 else "not_allowed",
                    path=f"/{number}",
                )
        for name, words in commands.items():
            started = time.perf_counter()
            peak = subprocess.check_output([sys.executable, "-c", _PEAK, KEYLESS, "log", *words, path])
            found[name] += [
                time.perf_counter() - started,
                *([int(peak) * 1024 / 1e6] if size == SIZES[-1] else []),
            ]
    return found
