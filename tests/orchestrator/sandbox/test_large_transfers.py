"""Large bodies and stalled readers, with the owner's peak memory read from the kernel."""

import re
import time
from pathlib import Path

import pytest

from tests.support.cli import last_rows
from tests.support.pki import HOST
from tests.support.servers import nginx, shared_folder

CURL = 'curl -fsS -H "Authorization: Bearer $TOKEN"'
CEILING_MB = 150


def peak_megabytes(owner):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{owner.pid}/status").read_text())[1]) * 1024 / 1e6


@pytest.fixture
def files(api, tmp_path):
    """nginx, since it obeys HTTP/2 flow control and is not the slower side."""
    folder = shared_folder(tmp_path, "files")
    with (folder / "large").open("wb") as file:
        file.truncate(10**9)
    with nginx(folder, "dav_methods PUT;") as (port, container):
        api.policy(
            {"secrets": {"TOKEN": {"to": HOST}}, "upstream": {"connect_to": {HOST: f"127.0.0.1:{port}"}}}
        )
        yield container
    (folder / "uploaded").unlink(missing_ok=True)


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_gigabyte_goes_down_and_up(background, files, version, record_property):
    owner = background(f"""echo ready
        {CURL} {version} https://{HOST}/large | wc -c
        head -c 1000000000 /dev/zero | {CURL} {version} -T - https://{HOST}/uploaded; echo $?; read _""")
    assert [owner.stdout.readline() for _ in range(2)] == ["1000000000\n", "0\n"]
    record_property("peak_megabytes", peak_megabytes(owner))
    assert peak_megabytes(owner) < CEILING_MB
    assert files.exec_run("stat -c %s uploaded").output == b"1000000000\n"
    assert [(row["sent"], row["received"]) for row in last_rows()] == [(0, 10**9), (10**9, 0)]


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_stalled_reader_stalls_its_upstream(background, files, version, record_property):
    def served():
        return int(files.exec_run(["sh", "-c", "cat /proc/$(pgrep nginx)/io"]).output.split()[1])

    owner = background(
        f"exec 3<&0; echo ready; {CURL} {version} https://{HOST}/large | (read _ <&3; wc -c); read _"
    )
    before = 0
    while (now := served()) < 10**6 or now != before:
        before = now
        time.sleep(1)
    assert now < 10**8
    print(file=owner.stdin, flush=True)
    assert owner.stdout.readline() == "1000000000\n"
    record_property("peak_megabytes", peak_megabytes(owner))
    assert peak_megabytes(owner) < CEILING_MB
