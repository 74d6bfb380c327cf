"""What differs between engines, and the doctor."""

import errno
import os
import subprocess

import docker
import pytest
import trio

from keyless import EngineError, Sandbox, SandboxLost, backends
from keyless.backends.docker import confinement, sidecar
from keyless.host.progress import Progress
from keyless.images.builder import Builder
from keyless.spec.recipe import Recipe
from keyless.spec.settings import configure
from keyless_gateway import private_folder
from tests.support.cli import keyless
from tests.support.matrix import HAS_LIMITS, IS_PODMAN
from tests.support.waiting import eventually

CALLS = """
import ctypes, platform
numbers = {"x86_64": (165, 250, 321, 298, 323, 308, 175, 304, 246), "aarch64": (40, 219, 280, 241, 282, 268, 105, 265, 104)}
library = ctypes.CDLL(None, use_errno=True)
print(*{library.syscall(number, 0, 0, 0, 0, 0) and ctypes.get_errno() for number in numbers[platform.machine()]})
"""


def test_the_doctor_passes_a_sound_engine():
    assert [line.split()[0] for line in keyless("doctor").stdout.splitlines()] == ["ok"] * 6


def test_the_doctor_names_each_fix(tmp_path):
    assert (
        "start Docker"
        in keyless("doctor", "--backend", "docker", env={"DOCKER_HOST": "unix:///nonexistent"}, code=1).stdout
    )
    assert "Give it more" in keyless("doctor", "--memory", "900t", code=1).stdout
    (tmp_path / "socket").touch(0)
    wrapper = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    closed = {"DOCKER_HOST": f"unix://{tmp_path}/socket"}
    assert (
        "docker group" in keyless("doctor", "--backend", "docker", env=closed, wrapper=wrapper, code=1).stdout
    )


def test_a_kernel_without_nftables_is_named(monkeypatch):
    def without_nft(*arguments):
        config = usual(*arguments)
        config["HostConfig"]["Mounts"].append(
            {"Type": "bind", "Source": "/bin/false", "Target": "/usr/sbin/nft"}
        )
        return config

    usual = sidecar.sidecar_config
    monkeypatch.setattr(sidecar, "sidecar_config", without_nft)
    with pytest.raises(EngineError, match="load the nf_tables"):
        Sandbox().start()


def test_a_limit_that_the_kernel_does_not_enforce_stops_the_start(monkeypatch):
    if HAS_LIMITS:  # an engine that says yes, and applies nothing
        check = confinement.check_inside
        monkeypatch.setattr(
            confinement,
            "check_inside",
            lambda guest, wanted, info: check(guest, {**wanted, "PidsLimit": 99}, info),
        )
    with pytest.raises(EngineError, match="--pids 0"):
        Sandbox(pids=0 if HAS_LIMITS else 99).start()


def test_seccomp_refuses_what_dockers_own_profile_does():
    # mount, keyctl, bpf, perf_event_open, userfaultfd, setns, init_module, open_by_handle_at and kexec_load
    assert keyless("run", "--root", "python3", "-c", CALLS).stdout == "1\n"


def test_no_core_dump_can_be_turned_on(box):
    assert box.exec("ulimit -H -c").stdout == b"0\n"


def test_the_engines_own_proxy_variables_stay_out(monkeypatch, engine):
    if IS_PODMAN:
        address = f"unix://{private_folder()}/test-{os.getpid()}.sock"
        service = subprocess.Popen(
            ["podman", "system", "service", "--time=20", address],
            env={**os.environ, "https_proxy": "http://me:hunter2@127.0.0.1:9"},
        )
        eventually(lambda: os.path.exists(address[7:]))  # noqa: PTH110
        monkeypatch.setenv("CONTAINER_HOST", address)
    monkeypatch.setenv("https_proxy", "http://me:hunter2@127.0.0.1:9")
    with Sandbox(root=True) as box:
        assert b"hunter2" not in box.exec("cat /proc/*/environ").stdout
        assert "hunter2" not in str(engine.inspect_container(f"keyless-{box.id}"))
    if IS_PODMAN:
        service.terminate()
        service.wait()


def test_the_relay_mounts_nothing_and_its_loss_ends_the_sandbox(engine):
    with Sandbox(wire="relay") as box:
        assert engine.inspect_container(f"keyless-{box.id}-net")["Mounts"] == []
        engine.kill(f"keyless-{box.id}-net")
        with pytest.raises(SandboxLost):
            box.exec("sleep 60")


def test_a_runtime_is_passed_through():
    assert "nonesuch" in keyless("run", "--runtime", "nonesuch", "true", code=125).stderr
    keyless("run", "--runtime", "runc", "true")


def test_unknown_calls_are_not_implemented_and_new_ones_allowed(box):
    # cachestat, futex_wake, mseal, setxattrat, and one that no kernel has.
    script = """import ctypes
for number in (451, 454, 462, 463, 999):
    ctypes.CDLL(None, use_errno=True).syscall(number, -1, 0, 0, 0, 0, 0)
    print(ctypes.get_errno())"""
    answers = list(map(int, box.exec(["python3", "-c", script]).stdout.split()))
    assert (errno.EPERM in answers, answers[-1]) == (False, errno.ENOSYS)


def test_an_image_of_the_users_own_cannot_be_pulled_over(engine, box, unique, monkeypatch):
    monkeypatch.setattr(
        docker.APIClient, "inspect_distribution", lambda *_: {"Descriptor": {"digest": "another"}}
    )
    engine.commit(f"keyless-{box.id}", unique, pause=False)

    async def layers():
        async with backends.connect(settings := configure().settings) as backend:
            return await Builder(backend, settings, {}, Progress(), refresh=True, dry_run=True).layers(
                Recipe(unique)
            )

    assert [layer.status for layer in trio.run(layers)] == ["ready"]
