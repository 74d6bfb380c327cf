"""`make test-vm`: part of the conformance suite against Debian 13's Docker, from inside its machine and from outside."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import docker
import trio

from keyless import backends
from keyless.host.progress import Progress
from keyless.images import recipes
from keyless.images.builder import Builder
from keyless.spec.settings import configure
from tests.support.servers import free_port

FOLDER = Path("/var/tmp/keyless-vm")
SUITE = "tests/orchestrator/backends/conformance"
# Emulation is some twenty times slower, so these are few, and none has a short time-out.
EITHER_SIDE = """one_way_out a_key_goes_only no_container_outlives four_endings scripts_large the_doctor_passes
    stages_here_documents (only_loopback and install) copy_and_add work_comes_back commits_come_home_in_a_copy"""
INSIDE = "no_key_inside a_mount_is_editable seccomp_refuses unknown_calls over_its_disk_budget cannot_be_pulled_over"


def pytest_words(names):
    chosen = " or ".join(re.findall(r"\(.*?\)|\S+", names))
    return [
        ".venv/bin/pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        SUITE,
        "-k",
        chosen,
        *sys.argv[2:],
    ]


@contextmanager
def machine(engine_port, shell_port):
    """It reaches nothing, and only this machine's loopback reaches it."""
    forwards = f"hostfwd=tcp:127.0.0.1:{engine_port}-:2375,hostfwd=tcp:127.0.0.1:{shell_port}-:23"
    command = f"""qemu-system-x86_64 -accel tcg,thread=multi -cpu qemu64 -smp 2 -m 6G -nodefaults -display none
        -serial file:{FOLDER}/console -kernel {FOLDER}/root/vmlinuz -initrd {FOLDER}/root/initrd.img
        -append 'root=/dev/vda rw console=ttyS0 mitigations=off' -device virtio-rng-pci
        -drive file={FOLDER}/disk,format=raw,if=virtio,cache=unsafe -nic user,model=virtio,restrict=on,{forwards}"""
    with subprocess.Popen(shlex.split(command)) as qemu:
        try:
            for _ in range(100):
                with suppress(docker.errors.DockerException, OSError):
                    api = docker.APIClient(f"tcp://127.0.0.1:{engine_port}", timeout=5)
                    break
                time.sleep(3)
            else:
                sys.exit(f"its Docker did not answer: see {FOLDER}/console")
            api.timeout = 1800
            yield api
        finally:
            qemu.kill()


async def layers_of(recipe, **how):
    async with backends.connect(settings := configure().settings) as backend:
        return await Builder(backend, settings, os.environ, Progress(), **how).layers(recipe(settings))


def copy_images(api, address):
    """An image's name follows from its parent's id, which containerd's store gives anew."""
    built = {recipe: trio.run(layers_of, recipe) for recipe in (recipes.default, recipes.sidecar)}
    names = [layer.reference for layers in built.values() for layer in layers]
    with (
        closing(docker.APIClient()) as ours,
        ours.get(f"{ours.base_url}/images/get", params={"names": names}, stream=True) as saved,
    ):
        list(api.load_image(saved.iter_content(1024**2)))
    os.environ["DOCKER_HOST"] = address
    for recipe, layers in built.items():
        for depth, layer in enumerate(layers):
            wanted = trio.run(lambda recipe=recipe: layers_of(recipe, dry_run=True))[depth].reference
            api.tag(layer.reference, *wanted.split(":"))


def passes_inside(shell_port):
    with socket.create_connection(("127.0.0.1", shell_port)) as shell:
        command = shlex.join(pytest_words(f"{EITHER_SIDE} {INSIDE}"))
        shell.sendall(
            f"cd {shlex.quote(str(Path.cwd()))}; {command} </dev/null; echo exit $?; exit\n".encode()
        )
        for line in shell.makefile():
            print(line, end="", flush=True)
    return line == "exit 0\n"


def main():
    engine_port, shell_port, sides = free_port(), free_port(), sys.argv[1:2] or ["both"]
    with machine(engine_port, shell_port) as api:
        info = api.info()
        facts = [
            info[name]
            for name in ("ServerVersion", "CgroupDriver", "CgroupVersion", "SecurityOptions", "DriverStatus")
        ]
        print(*facts, flush=True)
        assert all(word in str(facts) for word in ("systemd", "'2'", "apparmor", "containerd"))
        copy_images(api, f"tcp://127.0.0.1:{engine_port}")
        passed = [passes_inside(shell_port)] if sides != ["outside"] else []
        passed += [subprocess.run(pytest_words(EITHER_SIDE)).returncode == 0] if sides != ["inside"] else []
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
