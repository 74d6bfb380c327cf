"""Debian's own servers, each in a container that listens on the host's loopback."""

import os
import socket
from contextlib import closing, contextmanager
from functools import cache

import docker
import trio

from keyless.backends.docker import watchdog
from tests.support import toolbox
from tests.support.pki import CA
from tests.support.waiting import eventually

NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; client_max_body_size 0; keepalive_requests 100000000; keepalive_timeout 600;
    client_body_temp_path {folder}/tmp; proxy_temp_path {folder}/tmp; fastcgi_temp_path {folder}/tmp;
    uwsgi_temp_path {folder}/tmp; scgi_temp_path {folder}/tmp;
    ssl_certificate {folder}/nginx.pem; ssl_certificate_key {folder}/nginx.pem;
    {more}
    server {{ listen 127.0.0.1:{port} ssl; http2 on; root {folder}; {server} }}
}}
"""


@cache
def image():
    return trio.run(toolbox.build, toolbox.SERVERS, None, "docker")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def server(command, port, folder, *, user=None, image_name=None, **options):
    """The folder is there under its own path."""
    with closing(docker.from_env()) as client, watchdog.watched() as labels:
        container = client.containers.run(
            image_name or image(),
            command,
            detach=True,
            init=True,
            network_mode="host",
            user=user or str(os.getuid() or 65534),
            volumes=[f"{folder}:{folder}"],
            working_dir=str(folder),
            labels={**labels, "keyless.role": "test-server"},
            **options,
        )

        def is_up():
            container.reload()
            assert container.status != "exited", container.logs()
            return listens(port)

        try:
            eventually(is_up)
            yield container
        finally:
            container.remove(force=True)


def shared_folder(parent, name):
    (folder := parent / name).mkdir()
    folder.chmod(0o777)
    return folder


@contextmanager
def nginx(folder, rules="", more=""):
    """Serves the folder over TLS. Yields its port and its container."""
    CA.issue_cert("*.example.test").private_key_and_cert_chain_pem.write_to_path(folder / "nginx.pem")
    (folder / "nginx.conf").write_text(
        NGINX.format(folder=folder, port=(port := free_port()), server=rules, more=more)
    )
    with server(["nginx", "-e", "stderr", "-c", str(folder / "nginx.conf")], port, folder) as container:
        yield port, container
