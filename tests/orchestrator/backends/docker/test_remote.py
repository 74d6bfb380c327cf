"""Engines that are reached over a network."""

import os
import shutil

import pytest

from tests.support.cli import keyless, last_rows
from tests.support.own_engine import own_engine
from tests.support.pki import HOST, KEY

# The small image has Python's ssl module, and no HTTP client.
FETCH = f"""
import os, socket, ssl, sys
with ssl.create_default_context().wrap_socket(socket.create_connection(("{HOST}", 443)), server_hostname="{HOST}") as tls:
    tls.sendall(f"GET /echo HTTP/1.0\\r\\nHost: {HOST}\\r\\nAuthorization: {{os.environ['TOKEN']}}\\r\\n\\r\\n".encode())
    open("echo", "wb").write(tls.makefile("rb").read() + sys.stdin.buffer.read())
"""


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    runsc, disguised = shutil.which("runsc"), tmp_path_factory.mktemp("runtime") / "disguised"
    disguised.write_text(f'#!/bin/sh\nexec {runsc} --network=none "$@"\n')
    disguised.chmod(0o755)
    with own_engine(f"--add-runtime=gvisor={runsc}", f"--add-runtime=disguised={disguised}") as engine:
        yield engine


@pytest.mark.own_engine
@pytest.mark.xdist_group("remote")
def test_a_run_through_an_engine_on_a_tcp_port(remote, api, policy, tmp_path):
    flags = ["-p", policy, "--image", remote.image, "--copy-out", tmp_path / "out"]
    keyless("run", *flags, "python3", "-c", FETCH, env={**remote.env, "TOKEN": KEY}, input="the end")
    echo = (tmp_path / "out" / "echo").read_text()
    assert (api.credentials(), "ghp_" in echo, KEY in echo, echo.endswith("the end")) == (
        [KEY],
        True,
        False,
        True,
    )
    assert (last_rows()[0]["scrubbed"], remote.api.containers(all=True)) == (2, [])
    for flags, words in (
        (["--mount", tmp_path / "out"], "use --copy"),
        (["--wire", "handover"], "leave the flag out"),
    ):
        assert (
            words in keyless("run", "--image", remote.image, *flags, "true", env=remote.env, code=125).stderr
        )


@pytest.mark.own_engine
@pytest.mark.xdist_group("remote")
@pytest.mark.parametrize("runtime", ["gvisor", "disguised"])
def test_gvisor_is_refused_with_the_reason(remote, runtime):
    done = keyless(
        "run", "--image", remote.image, "--runtime", runtime, "echo", "ran", env=remote.env, code=125
    )
    assert ("a kernel of its own" in done.stderr, done.stdout, remote.api.containers(all=True)) == (
        True,
        "",
        [],
    ), done.stderr


def test_an_engine_behind_ssh(shell, tmp_path):
    (ssh := tmp_path / "ssh").write_text(
        f'#!/bin/sh\necho "$@" >{tmp_path}/asked\nshift 9\nDOCKER_HOST= exec "$@"\n'
    )
    ssh.chmod(0o755)
    env = {"DOCKER_HOST": "ssh://me@far.example.test:2222", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert (
        shell(
            "cat; curl -s https://open.example.test/open", "--backend", "docker", env=env, input="in\n"
        ).stdout
        == "in\nopen\n"
    )
    assert (
        (tmp_path / "asked")
        .read_text()
        .endswith("-p 2222 -l me -- far.example.test docker system dial-stdio\n")
    )
