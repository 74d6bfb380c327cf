"""A Docker engine of the test's own, on a loopback TCP port. Starting one takes root."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.pki import CA
from tests.support.servers import free_port, listens
from tests.support.waiting import eventually

AS_ROOT = [] if os.getuid() == 0 else ["sudo", "-n"]
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


@contextmanager
def own_engine(*flags):
    """Yields the variables that reach it, and its process. It demands a client certificate."""
    folder, port = Path(tempfile.mkdtemp(prefix="engine-", dir="/tmp")), free_port()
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
            "dockerd",
            f"--host=tcp://127.0.0.1:{port}",
            "--tlsverify",
            "--bridge=none",
            "--iptables=false",
            "--ip-forward=false",
        ),
        *(
            f"--tlscacert={folder}/ca.pem",
            f"--tlscert={folder}/cert.pem",
            f"--tlskey={folder}/key.pem",
            f"--pidfile={folder}/pid",
        ),
        *(f"--data-root={folder}/data", f"--exec-root={folder}/run", f"--config-file={folder}/daemon.json"),
        f"--containerd-namespace={folder.name}",
        *flags,
    ]
    env = {
        "DOCKER_HOST": f"tcp://127.0.0.1:{port}",
        "DOCKER_TLS_VERIFY": "1",
        "DOCKER_CERT_PATH": str(folder),
    }
    # In a network namespace it could not be reached, and outside one it would delete the other engine's bridge.
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([*AS_ROOT, "env", f"PATH={_PATH}", *command], stdout=log, stderr=log) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or listens(port))
            assert process.poll() is None, (folder / "log").read_text()
            yield SimpleNamespace(env=env, process=process)
        finally:
            process.terminate()
            process.wait()
            subprocess.run([*AS_ROOT, "rm", "-rf", folder])
