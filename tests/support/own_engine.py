"""A Docker engine of the test's own, on a loopback TCP port, with TLS both ways. Starting one takes root."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import docker
import trio

from keyless.images import base, recipes
from keyless.spec.settings import configure
from tests.support import toolbox
from tests.support.pki import CA

# It needs a network namespace of its own, or it would delete the other engine's bridge. So the port is handed in.
_START = 'export PATH=$PATH:/usr/sbin:/sbin LISTEN_FDS=1 LISTEN_PID=$$; exec 3<&0 </dev/null; exec unshare --net "$@"'


@contextmanager
def own_engine(*flags):
    """Yields the variables that reach it, a way to kill it, a client, and an image that it has."""
    # Its name is containerd's namespace too, which refuses some that tempfile makes.
    (folder := Path(f"/tmp/engine-{os.urandom(4).hex()}")).mkdir(mode=0o700)
    certificate = CA.issue_cert("127.0.0.1")
    for name, blob in {
        "ca": CA.cert_pem,
        "cert": certificate.cert_chain_pems[0],
        "key": certificate.private_key_pem,
    }.items():
        blob.write_to_path(folder / f"{name}.pem")
    (folder / "daemon.json").write_text("{}")
    command = [
        *(
            "sh",
            "-c",
            _START,
            "-",
            "dockerd",
            "--host=fd://",
            "--tlsverify",
            "--bridge=none",
            "--iptables=false",
        ),
        *(f"--tlscacert={folder}/ca.pem", f"--tlscert={folder}/cert.pem", f"--tlskey={folder}/key.pem"),
        *(f"--data-root={folder}/data", f"--exec-root={folder}/run", f"--config-file={folder}/daemon.json"),
        *(f"--pidfile={folder}/pid", f"--containerd-namespace={folder.name}", *flags),
    ]
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        env = {
            "DOCKER_HOST": f"tcp://127.0.0.1:{listener.getsockname()[1]}",
            "DOCKER_TLS_VERIFY": "1",
            "DOCKER_CERT_PATH": str(folder),
        }
        process = subprocess.Popen(command, stdin=listener, stdout=log, stderr=log)

    def kill():
        """As a crash would. What it leaves running is ended too, so that the test leaves nothing."""
        ours = [each["Id"] for each in client.api.containers()]
        process.kill()
        process.wait()
        for pid in _processes_of(ours):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    try:
        with closing(docker.from_env(environment=env, version="1.41")) as client:
            client.api.trust_env = False
            yield SimpleNamespace(env=env, kill=kill, api=client.api, image=_lend_images(client.api))
    finally:
        process.terminate()
        process.wait()
        mounted = [
            line.split()[1] for line in Path("/proc/mounts").read_text().splitlines() if f" {folder}/" in line
        ]
        for point in reversed(mounted):
            subprocess.run(["umount", "--lazy", point], check=False)
        with suppress(OSError):
            shutil.rmtree(folder)


def _processes_of(containers):
    """Those in a container's cgroup, and its shim, which has the container's id as an argument."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            marks = (process / "cgroup").read_bytes() + (process / "cmdline").read_bytes()
            if any(each.encode() in marks for each in containers):
                yield int(process.name)


def _lend_images(api):
    settings = configure().settings
    sidecar = trio.run(toolbox.build, None, recipe := recipes.sidecar(settings), "docker")
    under = trio.run(toolbox.build, None, replace(recipe, steps=recipe.steps[:-1]), "docker")
    with closing(docker.from_env()) as usual:
        url, names = f"{usual.api.base_url}/images/get", [base.pin_of(settings.base_image), under, sidecar]
        with usual.api.get(url, params={"names": names}, stream=True) as archive:
            list(api.load_image(archive.iter_content(1024**2)))
    return sidecar
