"""What reading a large audit log costs."""

import time
from contextlib import closing

from keyless_gateway.audit.chain import public_pem
from tests.support.cli import output_and_peak
from tests.support.logs import SIGNER, add_many, log_at

SIZES = (250_000, 1_000_000)


def measure(folder):
    """For each command: its seconds at each size, and its peak megabytes at the last."""
    (key := folder / "audit.pem").write_text(public_pem(SIGNER.public_key()))
    commands = {
        "log --denied": ["--denied", "--key", key],
        "log summary": ["summary", "--key", key],
        "log verify": ["verify", "--key", key],
    }
    seconds, peaks = {name: [] for name in commands}, {}
    for size in SIZES:
        with closing(log_at(path := folder / f"log-{size}")) as log:
            add_many(log, size, hosts=1000)
        for name, words in commands.items():
            started = time.perf_counter()
            _, peaks[name] = output_and_peak("log", *words, path)
            seconds[name].append(time.perf_counter() - started)
    return {name: [*seconds[name], peaks[name] / 1e6] for name in commands}
