"""The gateway as a proxy on loopback, for programs that are told to use it."""

import secrets
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from keyless.host.background import open_background
from keyless.spec.errors import UsageError
from keyless_certs import trust
from keyless_gateway import SessionHandle, SocketStream, claim_port

_FOLDER = "/etc/keyless"


@asynccontextmanager
async def open_proxy(session: SessionHandle, port: int = 0) -> AsyncIterator[tuple[dict[str, str], Path]]:
    """Yields the variables that lead clients to it, and the folder that stands for /etc/keyless in them."""
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {port}: {error.strerror}. Leave --port out to get a free one"
        ) from None
    token = secrets.token_hex(24)
    url = f"http://keyless:{token}@127.0.0.1:{listener.getsockname()[1]}"
    with (
        trio.socket.from_stdlib_socket(listener) as waiting,
        claim_port(waiting.getsockname()[1]),
        tempfile.TemporaryDirectory(prefix="keyless-") as folder,
    ):
        Path(folder).chmod(0o755)  # nothing in it is secret, and a job may run as another user
        for path, content in trust.trust_files(session.authority_pem).items():
            if path.rpartition("/")[0] == _FOLDER:
                Path(path.replace(_FOLDER, folder)).write_bytes(content)
        proxies = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": ""}
        variables = {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            "NODE_USE_ENV_PROXY": "1",
            **{name: value.replace(_FOLDER, folder) for name, value in trust.VARIABLES.items()},
        }

        async def accept() -> SocketStream:
            return SocketStream((await waiting.accept())[0])

        async with open_background() as background:
            background.start(session.serve_proxy, accept, token)
            yield variables, Path(folder)
