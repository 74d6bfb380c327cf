"""Large bodies and stalled readers, with the owner's peak memory read from the kernel."""

import re
import time
from pathlib import Path

import pytest

from tests.support.cli import last_rows
from tests.support.pki import HOST

CURL = 'curl -fsS -H "Authorization: Bearer $TOKEN"'
CEILING_MB = 150


def peak_megabytes(owner):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{owner.pid}/status").read_text())[1]) * 1024 / 1e6


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_gigabyte_goes_down_and_up(background, version, record_property):
    owner = background(f"""echo ready
        {CURL} {version} https://{HOST}/megabytes/1000 | wc -c
        head -c 1000000000 /dev/zero | {CURL} {version} -T - https://{HOST}/upload; read _""")
    assert [owner.stdout.readline() for _ in range(2)] == ["1000000000\n"] * 2
    record_property("peak_megabytes", peak_megabytes(owner))
    assert peak_megabytes(owner) < CEILING_MB
    assert [(row["sent"], row["received"]) for row in last_rows()] == [(0, 10**9), (10**9, 11)]


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_stalled_reader_stalls_its_upstream(background, api, version, record_property):
    owner = background(
        f"exec 3<&0; echo ready; {CURL} {version} https://{HOST}/megabytes/300 | (read _ <&3; wc -c); read _"
    )
    before = 0
    while not api.downloaded or api.downloaded != before:
        before = api.downloaded
        time.sleep(1)
    assert api.downloaded < 100
    print(file=owner.stdin, flush=True)
    assert owner.stdout.readline() == "300000000\n"
    record_property("peak_megabytes", peak_megabytes(owner))
    assert peak_megabytes(owner) < CEILING_MB
