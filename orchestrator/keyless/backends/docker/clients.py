"""Finds the engine, and makes a client for it. It all blocks."""

import hashlib
import os
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.constants import DEFAULT_DOCKER_API_VERSION
from docker.context import ContextAPI
from docker.errors import DockerException
from docker.utils import kwargs_from_env

from keyless.backends import helper_environment
from keyless.host.files import try_lock
from keyless.spec.errors import EngineError
from keyless_gateway import private_folder

THREADS = 64
_CALL_SECONDS = 600
_SERVICE_IDLE_SECONDS = 300
_SERVICE_START_SECONDS = 30


def open_client(backend: str, runtime: str | None = None) -> tuple[Any, str]:
    """The SDK's client, and the engine's address."""
    try:
        options = {"base_url": _podman_address(runtime)} if backend == "podman" else kwargs_from_env()
        if "base_url" not in options:
            options = {**ContextAPI.kwargs_from_context(), **options}
        address = options.get("base_url") or "unix:///var/run/docker.sock"
        if address.startswith("ssh://"):
            options = {"base_url": _over_ssh(address, backend, os.getpid())}
        api = docker.APIClient(
            **options, version=DEFAULT_DOCKER_API_VERSION, timeout=_CALL_SECONDS, max_pool_size=THREADS
        )
        # A company's proxy is not the way to the engine, nor its CA the engine's. So this comes before any request.
        api.trust_env = False
        api._version = api.version(api_version=False)["ApiVersion"]  # type: ignore[attr-defined]
    except (DockerException, OSError) as error:
        if "Permission denied" in str(error):
            fix = "add yourself to the docker group (`sudo usermod -aG docker $USER`) and log in again"
            raise EngineError(f"you may not use the engine's socket: {fix}") from None
        fix = (
            "check CONTAINER_HOST"
            if backend == "podman"
            else "start Docker, or point DOCKER_HOST or your Docker context at it"
        )
        other = (
            ". Podman is installed, for --backend podman"
            if backend != "podman" and shutil.which("podman")
            else ""
        )
        raise EngineError(f"no container engine answers: {fix}{other}") from error
    # The SDK keeps a pool for each URL, so every container and exec would leave connections open.
    if adapter := getattr(api, "_custom_adapter", None):
        pool_for = adapter.get_connection
        adapter.get_connection = lambda url, proxies=None: pool_for(api.base_url)
    return api, address


def _podman_address(runtime: str | None) -> str:
    if address := os.environ.get("CONTAINER_HOST"):
        return address
    if not shutil.which("podman"):
        raise EngineError("Podman is not installed: install version 4 or newer")
    if os.uname().sysname != "Linux":
        ask = ["podman", "machine", "inspect", "--format", "{{.ConnectionInfo.PodmanSocket.Path}}"]
        if not _listens(path := Path(subprocess.run(ask, capture_output=True, text=True).stdout.strip())):
            raise EngineError("Podman's machine is not running: start it with `podman machine start`")
        return f"unix://{path}"
    if runtime:  # its API takes none, and only a service of our own can be told one
        return f"unix://{_own_service(['--runtime', runtime])}"
    usual = Path((os.getuid() and os.environ.get("XDG_RUNTIME_DIR")) or "/run", "podman", "podman.sock")
    return f"unix://{usual if (os.getuid() == 0 or usual.parts[2] != 'podman') and _listens(usual) else _own_service([])}"


def _own_service(options: list[str]) -> Path:
    """Every run of this user's shares it, and it ends by itself once idle."""
    path = private_folder() / f"podman-{hashlib.sha256(repr(options).encode()).hexdigest()[:8]}.sock"
    service, deadline = None, time.monotonic() + _SERVICE_START_SECONDS
    while not _listens(path) and time.monotonic() < deadline:
        with try_lock(path.with_suffix(".lock")) as held:
            if held and not _listens(path):
                path.unlink(missing_ok=True)
                with path.with_suffix(".log").open("wb") as log:
                    service = subprocess.Popen(
                        [
                            "podman",
                            *options,
                            "system",
                            "service",
                            f"--time={_SERVICE_IDLE_SECONDS}",
                            f"unix://{path}",
                        ],
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        env=helper_environment("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT"),
                        cwd="/",
                        start_new_session=True,
                    )
                while not _listens(path) and service.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.02)
                if service.poll() is not None:
                    words = path.with_suffix(".log").read_text(errors="replace").strip()[-500:]
                    raise EngineError(f"Podman's service did not start: {words}")
        time.sleep(0 if service else 0.05)
    return path


def _listens(path: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.connect(str(path))
        return True
    return False


@cache
def _over_ssh(address: str, program: str, pid: int) -> str:
    """A local socket whose every connection is an ssh session, as the engines' own clients have it."""
    parts = urlsplit(address)
    options = [
        *(["-p", str(parts.port)] if parts.port else []),
        *(["-l", parts.username] if parts.username else []),
    ]
    command = [
        "ssh",
        "-T",
        "-o",
        "BatchMode=yes",
        *options,
        "--",
        parts.hostname or "",
        program,
        "system",
        "dial-stdio",
    ]

    class Session(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            subprocess.run(command, stdin=self.request, stdout=self.request, env=helper_environment())

    folder = tempfile.TemporaryDirectory(dir=private_folder())
    server = socketserver.ThreadingUnixStreamServer(f"{folder.name}/ssh", Session)
    server.daemon_threads = True
    threading.Thread(target=lambda: (server.serve_forever(), folder), daemon=True).start()  # type: ignore[func-returns-value]
    return f"unix://{folder.name}/ssh"
