"""The six promises, in real containers. Every address here is inside the sandbox's own namespace."""

import base64
import json
import os
import signal
from pathlib import Path

import pytest

from keyless import AsyncSandbox
from keyless.backends.docker.engine import Engine
from keyless.spec.errors import EngineError
from tests.support.cli import keyless, last_rows
from tests.support.matrix import IS_PODMAN, IS_ROOTLESS
from tests.support.pki import HOST, KEY
from tests.support.waiting import eventually

CURL = 'curl -sS -m 20 -H "Authorization: Bearer $TOKEN"'
FORMS = [KEY.encode(), *(base64.b64encode(KEY[skip : skip + 36].encode()) for skip in range(3))]


def holds(needles, chunks):
    tail = b""
    for chunk in chunks:
        if any(needle in tail + chunk for needle in needles):
            return True
        tail = chunk[-100:]
    return False


def read_all(paths):
    for path in paths:
        try:
            yield path.read_bytes()
        except OSError:
            continue


def test_no_key_inside(background, engine, api, isolated):
    owner = background(
        f"""{CURL} -iv https://{HOST}/echo >echoed 2>&1; curl -siu "me:$TOKEN" https://{HOST}/echo >>echoed
        echo ready; echo $TOKEN; read _; cat echoed /proc/*/environ /proc/*/cmdline""",
        "--root",
    )
    placeholder = owner.stdout.readline().strip().encode()
    containers = owner.containers()
    assert api.credentials() == [f"Bearer {KEY}", f"me:{KEY}"]
    assert holds([placeholder], engine.get_archive(containers["sandbox"], "/workspace")[0])
    for container in containers.values():
        about = engine.inspect_container(container)
        assert not holds(FORMS, [json.dumps([about, engine.inspect_image(about["Image"])]).encode()])
        assert not holds(FORMS, engine.export(container))
    assert not holds(FORMS, read_all(Path("/proc").glob("[0-9]*/cmdline")))
    children = Path(f"/proc/{owner.pid}/task/{owner.pid}/children").read_text().split()
    assert not holds(FORMS, read_all(Path(f"/proc/{pid}/environ") for pid in children))
    output, errors = owner.communicate("\n")
    assert placeholder.decode() in output
    assert not holds(
        [*FORMS, b"PRIVATE KEY"],
        [
            output.encode(),
            errors.encode(),
            *read_all(path for path in isolated.rglob("*") if path.name != "audit.key"),
        ],
    )
    assert [row["scrubbed"] for row in last_rows()] == [2, 2]


PROBE = """
import ctypes, errno, json, socket

def attempt(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]

def call(number, *args):
    if ctypes.CDLL(None, use_errno=True).syscall(number, *args) < 0:
        raise OSError(ctypes.get_errno(), "")

def datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(5)
        sock.connect(("198.18.9.9", 443))
        sock.send(b"x")
        sock.recv(1)

print(json.dumps({
    "up": [n for _, n in socket.if_nameindex() if int(open(f"/sys/class/net/{n}/flags").read(), 16) & 1],
    "vsock": attempt(lambda: socket.socket(40)),
    "io_uring": attempt(lambda: call(425, 1, ctypes.create_string_buffer(120))),
    "raw": attempt(lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW)),
    "namespace": attempt(lambda: __import__("os").unshare(0x10000000)),
    "udp": attempt(datagram) in ("EPERM", "ECONNREFUSED"),
    "ipv6": bool(attempt(lambda: socket.create_connection(("2001:db8::1", 443), 5))),
}))
"""


@pytest.mark.parametrize("flags", [[], ["--root"]])
def test_one_way_out(shell, flags):
    found = json.loads(shell("python3 -", *flags, input=PROBE).stdout)
    refused = {"vsock": "EPERM", "io_uring": "ENOSYS", "raw": "EPERM", "namespace": "EPERM"}
    assert found == {"up": ["lo"], "udp": True, "ipv6": True, **refused}


def test_every_port_is_captured_and_the_sandboxes_own_servers_are_not(shell):
    done = shell("""
        python3 -m http.server 8443 >/dev/null 2>&1 &
        curl -so /dev/null -w '%{http_code} ' --retry 9 --retry-connrefused --retry-delay 1 http://$(hostname):8443/
        curl -so /dev/null -w '%{http_code} ' http://other.example.test:8443/
        curl -so /dev/null -w '%{http_code} ' http://198.18.0.1:1/
    """)
    assert done.stdout == "200 403 403 "
    assert [(row["host"], row["port"]) for row in last_rows()] == [
        ("other.example.test", 8443),
        ("198.18.0.1", 1),
    ]


def test_without_the_gateway_there_is_no_network(background, engine, api):
    owner = background("echo ready; read _")
    sandbox = owner.containers()["sandbox"]
    owner.send_signal(signal.SIGSTOP)
    attempt = engine.exec_create(sandbox, ["curl", "-m", "2", "https://open.example.test/open"])
    engine.exec_start(attempt)
    assert (engine.exec_inspect(attempt)["ExitCode"], api.seen) == (28, [])


@pytest.mark.parametrize("sabotage", ["network", "seccomp"])
async def test_a_sidecar_that_is_not_confined_stops_the_start(sabotage, engine, monkeypatch):
    network = engine.create_network(f"keyless-test-{os.urandom(4).hex()}", internal=True)["Id"]
    change = {"NetworkMode": network} if sabotage == "network" else {"SecurityOpt": ["seccomp=unconfined"]}
    if sabotage == "network" and IS_ROOTLESS:  # it may be unable to make one, and has no say over the host's
        change = {"NetworkMode": "host", "Sysctls": {}}
    create = Engine.container

    def container(self, role, config, name=None):
        config["HostConfig"].update(change if role == "sidecar" else {})
        return create(self, role, config, name)

    monkeypatch.setattr(Engine, "container", container)
    try:
        with pytest.raises(EngineError, match="a network interface" if sabotage == "network" else "vsock"):
            await AsyncSandbox().start()
    finally:
        engine.remove_network(network)


def test_a_key_goes_only_where_it_is_bound(shell, api):
    shell(f"""
        {CURL} https://open.example.test/; {CURL} http://{HOST}/
        {CURL} --connect-to ::open.example.test: https://{HOST}/
        {CURL} -H 'Host: open.example.test' https://{HOST}/
        curl -s -H 'Authorization: Bearer someone-elses' https://{HOST}/
    """)
    assert [row["reason"] for row in last_rows()] == [
        *["secret_misdirected"] * 2,
        *["host_mismatch"] * 2,
        "foreign_credential",
    ]
    assert api.seen == []


def test_the_sandbox_cannot_reach_its_policy_its_log_or_the_engine(background, engine, policy, api):
    owner = background(
        "echo ready; read _; find / -xdev -type s -o -name 'policy.yaml' -o -name '*.jsonl'; "
        "ps -eo comm=; curl -s https://other.example.test/open",
        "--root",
    )
    mounts = engine.inspect_container(owner.containers()["sandbox"])["Mounts"]
    assert [(each["Destination"], each["RW"]) for each in mounts] == [("/.keyless", False)]
    *processes, refusal = owner.communicate("\n")[0].splitlines()
    assert set(processes) == {"keyless", "sh", "ps"}
    assert json.loads(refusal)["error"]["reason"] == "not_allowed"


@pytest.mark.parametrize("signal_name", ["SIGCONT", "SIGSTOP"])
def test_no_container_outlives_a_killed_owner(background, engine, signal_name):
    owner = background("echo ready; sleep 600", "--root")
    engine.kill(owner.containers()["sandbox"], signal_name)
    assert set(owner.containers()) == {"sandbox", "sidecar"}
    owner.kill()
    owner.wait_until_nothing_is_left()


def test_containers_go_even_if_the_watchdog_is_killed_too(background):
    owner = background("echo ready; sleep 600")
    (watchdog,) = Path(f"/proc/{owner.pid}/task/{owner.pid}/children").read_text().split()
    os.kill(int(watchdog), signal.SIGKILL)
    owner.kill()
    if IS_PODMAN:  # the sidecar ends too, but cannot remove itself while the sandbox exists
        eventually(lambda: not owner.containers(running=True))
        owner.wait()
        keyless("gc")
    owner.wait_until_nothing_is_left()
