"""`python -m tests.fuzz.run SECONDS [TARGET...]` fuzzes each target. What fails is kept in found/ as a test."""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["keyless", "keyless_gateway", "keyless_policies", "wsproto"]):
    from tests.fuzz.targets import SEEDS

TARGETS = {target.__name__: target for target in SEEDS}


def fuzz(name, seconds):
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[TARGETS[name]]):
            Path(corpus, str(number)).write_bytes(seed)
        (found := Path(__file__).with_name("found")).mkdir(exist_ok=True)
        options = [
            f"-max_total_time={seconds}",
            "-seed=1",
            "-max_len=2000",
            "-timeout=10",
            f"-artifact_prefix={found}/{name}-",
        ]
        done = subprocess.run(
            [sys.executable, "-m", __spec__.name, "--one", name, corpus, *options],
            capture_output=True,
            text=True,
            errors="replace",
        )
    print(
        f"{name}: {done.stderr.splitlines()[-1] if not done.returncode else done.stdout[-1500:] or done.stderr[-1500:]}",
        flush=True,
    )
    return done.returncode


if sys.argv[1] == "--one":
    atheris.Setup([sys.argv[0], *sys.argv[3:]], TARGETS[sys.argv[2]])
    atheris.Fuzz()
else:
    codes = [fuzz(name, sys.argv[1]) for name in sys.argv[2:] or TARGETS]
    sys.exit(any(codes))
