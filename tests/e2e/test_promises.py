"""The six promises, in real containers. Every address here is inside the sandbox's own namespace."""

import base64
import json
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import trio
import trustme

from keyless import AsyncSandbox
from keyless.engines.engine import Engine
from keyless.errors import EngineError
from tests.support import pki
from tests.support.api import running_api
from tests.support.cli import keyless, last_rows, with_small_disk
from tests.support.matrix import IS_PODMAN, IS_ROOTLESS
from tests.support.pki import HOST, KEY
from tests.support.steps import AFTER_SENDING, BEFORE_SENDING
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


@pytest.mark.parametrize(
    "issue",
    [
        lambda: trustme.CA().issue_cert(HOST),
        lambda: pki.CA.issue_cert(
            HOST, not_before=datetime(2020, 1, 1, tzinfo=UTC), not_after=datetime(2021, 1, 1, tzinfo=UTC)
        ),
        lambda: pki.CA.issue_cert("other.example.test"),
    ],
    ids=["untrusted", "expired", "wrongly-named"],
)
def test_an_upstream_with_a_bad_certificate_gets_no_request(issue, tmp_path):
    with running_api(tmp_path, issue()) as api:
        policy = api.policy({"secrets": {"TOKEN": {"to": HOST}}})
        done = keyless("run", "-p", policy, "--", "sh", "-c", f"{CURL} https://{HOST}/", env={"TOKEN": KEY})
    assert (json.loads(done.stdout)["error"]["reason"], api.seen) == ("upstream_tls", [])


def test_nothing_leaves_once_the_logs_disk_is_full(shell, api, engine, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    wrapper = with_small_disk(disk, "16k", tmp_path)
    if subprocess.run([*wrapper[:-4], "true"], capture_output=True).returncode:
        # Where users may not make namespaces, a limit on file size fails writes in the same way.
        wrapper, disk = ["prlimit", "--fsize=16384"], tmp_path
    requests = f"{CURL} -o /dev/null -w '%{{http_code}}\\n' 'https://{HOST}/[1-100]'"
    done = shell(requests, "--audit", disk / "log", wrapper=wrapper)
    statuses = done.stdout.split()
    recorded = {json.loads(line).get("path") for line in (tmp_path / "log").read_text().splitlines()}
    assert (set(statuses), statuses[-1]) == ({"200", "503"}, "503")
    assert len(api.seen) == statuses.count("200")
    assert {request["path"] for request in api.seen} <= recorded
    assert "Is its disk full?" in done.stderr


async def test_errors_deny(api, monkeypatch):
    def explode(*_, **__):
        raise RuntimeError(KEY)

    async def run(script):
        result = await box.exec(script)
        return result.exit_code, (result.stdout + result.stderr).decode()

    policy = api.policy({"secrets": {"TOKEN": {"to": "*.example.test"}}})
    async with AsyncSandbox(policy, environ={"TOKEN": KEY}) as box:
        log = box.audit_log
        # connect_to needs no vetting, so that step is left to the gateway's own tests.
        for number, step in enumerate(s for s in BEFORE_SENDING + AFTER_SENDING if not s.endswith(".vet")):
            requests, faults = len(api.seen), log.read_text().count("internal_error")
            with monkeypatch.context() as patch:
                patch.setattr(step, explode)
                code, output = await run(f"{CURL} --http1.1 https://host{number}.example.test/echo")
            assert (code != 0, KEY in output) == (True, False), step
            assert len(api.seen) == requests + (step in AFTER_SENDING), step
            with trio.fail_after(10):
                while log.read_text().count("internal_error") == faults:
                    await trio.sleep(0.01)
        assert await run(f"{CURL} https://{HOST}/") == (0, "hello\n")
    assert KEY not in log.read_text()


def test_the_sandbox_cannot_reach_its_policy_its_log_or_the_engine(background, engine, policy, api):
    owner = background(
        "echo ready; read _; find / -xdev -type s -o -name 'policy.yaml' -o -name '*.jsonl'; "
        "ps -eo comm=; curl -s https://other.example.test/open",
        "--root",
    )
    assert engine.inspect_container(owner.containers()["sandbox"])["Mounts"] == []
    *processes, refusal = owner.communicate("\n")[0].splitlines()
    assert set(processes) == {"podman-init" if IS_PODMAN else "docker-init", "sh", "ps"}
    assert json.loads(refusal)["error"]["reason"] == "not_allowed"


def test_a_policy_in_the_current_folder_is_not_picked_up(api, tmp_path):
    for name in ("keyless.yaml", ".keyless.yaml", "policy.yaml", "config.yaml"):
        (tmp_path / name).write_text("mode: public")
    (tmp_path / ".env").write_text("KEYLESS_ROOT=1")
    done = keyless("run", "--", "sh", "-c", "id -u; curl -s https://open.example.test/", cwd=tmp_path)
    assert (done.stdout.split()[0], "not_allowed" in done.stdout) == ("10001", True)


@pytest.mark.parametrize(
    "script", ["", "pkill -STOP -P 1 -x sh; kill -STOP 1;"], ids=["idle", "keeper-stopped"]
)
def test_no_container_outlives_a_killed_owner(background, script):
    owner = background(f"{script} echo ready; sleep 600", "--root")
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


def test_the_suite_itself_notices_a_stray_lookup(tmp_path):
    env = {**os.environ, "TEST_STRAY_TRAFFIC": str(tmp_path / "stray")}
    lookup = "import sys; sys.audit('socket.getaddrinfo', 'a.test', 80, 0, 0, 0)"
    assert subprocess.run([sys.executable, "-c", lookup], env=env, capture_output=True).returncode
    assert "a.test" in (tmp_path / "stray").read_text()
