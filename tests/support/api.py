"""A loopback server with real HTTP/1.1, HTTP/2 and TLS: an API, a git host and a package index."""

import base64
import io
import json
import socket
import subprocess
import threading
import zipfile
from contextlib import contextmanager

import trio
from hypercorn.config import Config
from hypercorn.trio import serve

from tests.support.pki import CA, KEY


def replying(body, status=200, **fields):
    async def route(scope, receive, send):
        pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in fields.items()]
        await send({"type": "http.response.start", "status": status, "headers": pairs})
        await send({"type": "http.response.body", "body": body})

    return route


def wheel():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("tiny.py", "print('tiny works')\n")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr(
            "tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    return buffer.getvalue()


class Api:
    def __init__(self, folder, hosts):
        self.folder = folder
        self.hosts = hosts
        self.seen = []
        self.routes = {}
        self.port = self.plain_port = None

    def credentials(self):
        return [request["credential"] for request in self.seen if request["credential"]]

    def policy(self, document):
        """Writes the policy, with every test host routed here."""
        routes = {
            **dict.fromkeys(("*.example.test", *self.hosts), f"127.0.0.1:{self.port}"),
            "*.example.test:80": f"127.0.0.1:{self.plain_port}",
        }
        upstream = {"connect_to": routes, "ca": str(self.folder / "ca.pem"), **document.get("upstream", {})}
        (path := self.folder / "policy.yaml").write_text(
            json.dumps({**document, "upstream": upstream}, indent=1)
        )
        return path

    def add_repository(self, name):
        bare, work = self.folder / "git" / name, self.folder / "work"
        script = """
            git init -q --bare -b main "$0" && git -C "$0" config http.receivepack true
            git init -q -b main "$1" && cd "$1" && echo private >README && git add README
            git -c user.name=test -c user.email=test@example.test commit -qm first && git push -q "$0" main
        """
        subprocess.run(["sh", "-ec", script, bare, work], check=True)
        return bare

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        credential = headers.get("authorization", "")
        if credential.startswith("Basic "):
            credential = base64.b64decode(credential[6:]).decode()
        path = scope["path"]
        self.seen.append(
            {"path": path, "credential": credential, "version": scope["http_version"], **headers}
        )

        async def reply(body, status=200, more=False, **fields):
            pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in fields.items()]
            await send({"type": "http.response.start", "status": status, "headers": pairs})
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def chunks():
            while (message := await receive())["type"] == "http.request":
                yield message["body"]
                if not message.get("more_body"):
                    return

        if route := self.routes.get(path) or self.routes.get("*"):
            await route(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.send", "text": credential})
            while (await receive())["type"] != "websocket.disconnect":
                pass
        elif path == "/open":
            await reply(b"open\n")
        elif not credential.endswith(KEY):
            await reply(b"who are you?\n", 401, www_authenticate='Basic realm="test"')
        elif path == "/echo":
            await reply(json.dumps(headers).encode() + b"\n", x_echo=credential)
        elif path == "/simple/tiny/":
            await reply(
                b'<a href="/tiny-1.0-py3-none-any.whl">tiny-1.0-py3-none-any.whl</a>',
                content_type="text/html",
            )
        elif path.endswith(".whl"):
            await reply(wheel())
        elif path.startswith("/acme/"):
            head, body = await self._git(scope, headers, b"".join([chunk async for chunk in chunks()]))
            await reply(body, **dict(line.split(": ", 1) for line in head.decode().splitlines()))
        else:
            await reply(b"hello\n")

    async def _git(self, scope, headers, body):
        env = {
            "GIT_PROJECT_ROOT": str(self.folder / "git"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": scope["path"],
            "REQUEST_METHOD": scope["method"],
            "QUERY_STRING": scope["query_string"].decode(),
            "CONTENT_TYPE": headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": headers.get("content-encoding", ""),
            "GIT_PROTOCOL": headers.get("git-protocol", ""),
        }
        done = await trio.run_process(["git", "http-backend"], stdin=body, env=env, capture_stdout=True)
        return done.stdout.split(b"\r\n\r\n", 1)


@contextmanager
def running_api(folder, certificate=None, hosts=()):
    api = Api(folder, hosts)
    CA.cert_pem.write_to_path(folder / "ca.pem")
    (certificate or CA.issue_cert("*.example.test", *hosts)).private_key_and_cert_chain_pem.write_to_path(
        folder / "server.pem"
    )
    secure, plain = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    api.port, api.plain_port = secure.getsockname()[1], plain.getsockname()[1]
    config = Config()
    config.bind, config.insecure_bind = f"fd://{secure.detach()}", f"fd://{plain.detach()}"
    config.certfile = config.keyfile = str(folder / "server.pem")
    config.graceful_timeout, config.errorlog, config.keep_alive_timeout = 0.1, None, 60
    stop = threading.Event()

    async def run():
        await serve(
            api, config, shutdown_trigger=lambda: trio.to_thread.run_sync(stop.wait, abandon_on_cancel=True)
        )

    (thread := threading.Thread(target=trio.run, args=(run,), daemon=True)).start()
    try:
        yield api
    finally:
        stop.set()
        thread.join(5)
