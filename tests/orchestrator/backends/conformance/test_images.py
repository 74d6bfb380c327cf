import io
import json
import os
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio

from keyless import Sandbox, backends
from keyless.images import base, store
from keyless.spec.settings import configure
from tests.support.cli import keyless
from tests.support.pki import CA, KEY
from tests.support.servers import free_port, server, shared_folder

pytestmark = pytest.mark.xdist_group("images")  # Podman cannot list images while one is being removed


@pytest.fixture(scope="module")
def busybox(engine, toolbox_image):
    """The files of an image like Alpine: no bash, no glibc and no /etc/passwd."""
    container = engine.create_container(toolbox_image, ["true"])
    with tarfile.open(
        fileobj=io.BytesIO(b"".join(engine.get_archive(container, "/usr/bin/busybox")[0]))
    ) as packed:
        program = packed.extractfile("busybox").read()
    engine.remove_container(container)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        entry = tarfile.TarInfo("bin/busybox")
        entry.size, entry.mode = len(program), 0o755
        archive.addfile(entry, io.BytesIO(program))
        for name in [
            "sh",
            "cat",
            "ls",
            "head",
            "tee",
            "mkdir",
            "rm",
            "find",
            "chown",
            "chmod",
            "id",
            "sleep",
        ]:
            entry = tarfile.TarInfo(f"bin/{name}")
            entry.type, entry.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(entry)
    return buffer.getvalue()


@pytest.fixture
def make_base(engine, busybox, unique):
    def make(version, name=unique):
        engine.import_image_from_data(
            busybox, name, "latest", changes=[f"ENV VERSION={version}", f"LABEL test={unique}"]
        )
        return name

    return make


def test_an_image_is_used_as_it_is(make_base):
    with Sandbox(image=make_base(1)) as box:
        box.write_file("a/b", "text")
        assert (box.list_dir("a"), box.read_file("a/b"), box.exec("id -u").stdout) == (
            ["b"],
            b"text",
            b"10001\n",
        )
        assert box.exec("sleep 600", timeout=0.5).outcome == "timeout"


def test_a_built_image_keeps_nothing_of_its_build_container(make_base, unique, engine):
    image = keyless("image", "build", "--image", make_base(1), "--install", f"true {unique}").stdout.split()[
        0
    ]
    config = engine.inspect_image(image)["Config"]
    marks = {name for name, value in config["Labels"].items() if value}
    assert (marks - {"io.buildah.version"}, config.get("Entrypoint") or None) == (
        {"test", "keyless.title"},
        None,
    )


def test_from_adds_the_user_git_and_node():
    script = "whoami; node -p 'parseInt(process.versions.node) >= 22'; git init -q; git commit -q --allow-empty -m a; npm -v"
    assert keyless("run", "--from", configure().settings.base_image, "sh", "-ec", script).stdout.split()[
        :2
    ] == ["sandbox", "true"]


def test_the_user_can_install_packages_with_no_network():
    script = """mkdir tool; cd tool; echo '{"name": "tool", "version": "1.0.0", "bin": "cli.js"}' >package.json
        printf '#!/usr/bin/env node\\nconsole.log("installed")' >cli.js; npm i -g --offline . >&2; tool"""
    assert keyless("run", "sh", "-ec", script).stdout == "installed\n"


def test_installs_run_in_order_as_root_see_nothing_and_are_built_once(make_base, context, unique):
    (context / "file").write_text("")
    os.chown(context, os.getuid() or 4321, -1)
    flags = ["--image", make_base(1), "--mount", context, "--secret", "K=a.test"]
    flags += [
        "--install",
        f"sleep 2; mkdir .cache; echo $(id -u) $HOME [$K] $(ls /workspace) >.cache/a # {unique}",
    ]
    flags += ["--install", f"echo second >>.cache/a # {unique}"]
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(
                lambda _: keyless(
                    "run", *flags, "sh", "-ec", "echo mine >>~/.cache/a; cat ~/.cache/a", env={"K": KEY}
                ),
                range(2),
            )
        )
    assert {run.stdout for run in runs} == {"0 /home/sandbox []\nsecond\nmine\n"}
    assert sum(run.stderr.count(": done in") for run in runs) == 2


@pytest.mark.limits
def test_every_failure_is_reported_with_its_cause_and_never_retried(make_base, tmp_path, unique):
    scripts = {
        "plain": "echo first; echo last words; exit 7",
        "disk": "cat /bin/busybox >/dev/full",
        "memory": "a=$(head -c 200000000 /dev/zero | busybox tr '\\0' x)",
        "fine": f"true {unique}",
    }
    image = make_base(1)
    for name, script in scripts.items():
        (tmp_path / f"{name}.yaml").write_text(f"sandbox:\n  image: {image}\n  install: |\n    {script}")
    done = keyless(
        "image",
        "build",
        *(f"{name}.yaml" for name in scripts),
        cwd=tmp_path,
        env={"KEYLESS_BUILD_MEMORY": "32m"},
        code=3,
    )
    for words in ("exit 7` failed with exit code 7:", "  last words", "disk is full", "ran out of memory"):
        assert words in done.stderr
    assert (done.stdout.split()[1:], done.stderr.count("exit 7` ...")) == (["fine.yaml"], 1)
    log = done.stderr.split("The full log is ")[1].split("\n")[0]
    assert open(log).read().startswith("first\nlast words\n")  # noqa: PTH123, SIM115


def test_a_dockerfile_is_built_from_its_folder_without_what_is_private(context):
    text = "\ufeffARG KEYLESS_BASE\r\nfrom ${KEYLESS_BASE}\r\nCOPY . /app\r\n"
    text += "USER sandbox\r\nRUN echo a \\\r\n # note\r\n RUN >/tmp/ran\r\n"
    (context / "Dockerfile").write_text(text)
    (context / ".dockerignore").write_text("\ufeffignored \r\n")
    for name, content in {"kept": "1", "ignored": "", ".env": f"K={KEY}"}.items():
        (context / name).write_text(content)

    def run():
        return keyless(
            "run",
            "--dockerfile",
            context,
            "--secret",
            "K=a.test",
            "sh",
            "-c",
            "ls -A /app; cat /tmp/ran /app/kept",
            env={"K": KEY},
        )

    assert run().stdout.split() == [".dockerignore", "Dockerfile", "kept", "a", "RUN", "1"]
    (context / "ignored").write_text("changed")
    assert "building" not in run().stderr
    (context / "kept").write_text("2")
    assert run().stdout.split()[-1] == "2"
    assert "RUN lines" in keyless("run", "--dockerfile", context, "--install", "x", code=125).stderr
    assert "keep one" in keyless("run", "--dockerfile", context, "--image", "x", code=125).stderr


def test_image_build_keeps_secrets_out_of_the_context_as_a_run_does(context, tmp_path, unique):
    (context / "Dockerfile").write_text(f"ARG KEYLESS_BASE\nFROM $KEYLESS_BASE\nCOPY . /app\n# {unique}\n")
    (context / ".env").write_text(f"K={KEY}")
    (context / "large.log").write_bytes(bytes(2_000_000) + KEY.encode())
    secrets = {"K": {"to": "a.test", "from": {"dotenv": str(context / ".env")}}}
    policy = {"secrets": secrets, "sandbox": {"dockerfile": str(context)}}
    (path := tmp_path / "p.yaml").write_text(json.dumps(policy))
    image = keyless("image", "build", path, "--secret", "UNSET=a.test").stdout.split()[0]
    assert keyless("run", "--image", image, "ls", "-A", "/app").stdout == "Dockerfile\n"
    assert "building" not in keyless("run", "-p", path, "true").stderr
    (context / "Dockerfile").write_text(f"FROM scratch\nLABEL key={KEY}\n")
    assert "holds a real value" in keyless("image", "build", path, code=3).stderr


def test_a_dockerfile_on_another_base_gets_our_layer_or_says_why_not(context, make_base):
    (context / "Dockerfile").write_text(f"FROM {make_base(1)}\nRUN echo why; exit 4\n")
    assert (
        "RUN echo why; exit 4) failed with exit code 4"
        in keyless("image", "build", context / "Dockerfile", code=3).stderr
    )
    (context / "Dockerfile").write_text(f"FROM {make_base(1)}\n")
    assert "not Debian or Ubuntu" in keyless("image", "build", context / "Dockerfile", code=3).stderr
    # A copy of the default image's files, without its label or its Node.
    copy = "ARG KEYLESS_BASE\nFROM $KEYLESS_BASE\nRUN rm -r /opt/node /usr/local/bin/node\nLABEL keyless.basics=\n"
    (context / "Dockerfile").write_text(copy)
    assert keyless("run", "--dockerfile", context, "node", "-p", "6 * 7").stdout == "42\n"


@pytest.mark.parametrize("way", ["install", "dockerfile"])
def test_a_build_uses_the_companys_proxy_and_ca_and_keeps_neither(way, api, context, engine, unique):
    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            def pump(source, sink):
                with suppress(OSError):
                    while data := source.recv(65536):
                        sink.sendall(data)
                    sink.shutdown(socket.SHUT_WR)

            logins.append(self.headers["Proxy-Authorization"])
            with socket.create_connection(("127.0.0.1", api.port)) as upstream:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=pump, args=(self.connection, upstream), daemon=True).start()
                pump(upstream, self.connection)

    fetch = f"curl -fsS https://open.example.test/open >/got && ! env | grep pass-wor[d] # {unique}"
    (context / "Dockerfile").write_text(f"ARG KEYLESS_BASE\nFROM $KEYLESS_BASE\nRUN {fetch}\n")
    flags = ["--install", fetch] if way == "install" else ["--dockerfile", context]
    (policy := context.parent / "p.yaml").write_text("upstream: {connect_to: {open.example.test: 127.0.0.1}}")
    flags, logins = [*flags, "-p", policy], []
    with serving(Proxy) as port:
        env = {
            "HTTPS_PROXY": f"http://me:pass-word@127.0.0.1:{port}",
            "NODE_EXTRA_CA_CERTS": str(api.folder / "ca.pem"),
        }
        image = keyless("image", "build", *flags, env=env).stdout.split()[0]
    line = CA.cert_pem.bytes().decode().splitlines()[3]
    about = str([engine.inspect_image(image), engine.history(image)])
    assert ("pass-word" in about, line in about, len(logins)) == (False, False, 1)
    container = engine.create_container(image, ["true"])
    try:
        engine.get_archive(container, "/got")
        assert not any(line.encode() in chunk or b"pass-word@" in chunk for chunk in engine.export(container))
    finally:
        engine.remove_container(container)


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener.server_port
        listener.shutdown()


@pytest.fixture
def registry(tmp_path):
    folder, port = shared_folder(tmp_path, "registry"), free_port()
    (folder / "config.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: /tmp/r}}}}\nhttp: {{addr: '127.0.0.1:{port}'}}"
    )
    with server(
        ["docker-registry", "serve", "config.yml"], port, folder, environment={"OTEL_TRACES_EXPORTER": "none"}
    ):
        yield port


@pytest.fixture
def publish(engine, make_base, registry, unique):
    def publish(version):
        """By another name for the registry, so that what was pulled stays as it is."""
        name = make_base(version, f"localhost:{registry}/{unique}")
        assert "error" not in engine.push(name, "latest")
        engine.remove_image(name)
        return f"127.0.0.1:{registry}/{unique}"

    return publish


def test_a_tag_is_resolved_once_and_a_build_follows_it_when_it_has_moved(publish, unique):
    flags = ["--image", publish(1), "--install", f"echo $VERSION >/version # {unique}"]

    def statuses():
        return [
            line[2:10].strip()
            for line in keyless("image", "build", "--dry-run", *flags).stdout.splitlines()[1:]
        ]

    assert statuses() == ["missing", "to build"]
    assert keyless("run", *flags, "cat", "/version").stdout == "1\n"
    assert statuses() == ["ready", "ready"]
    publish(2)
    assert (statuses(), keyless("run", *flags, "cat", "/version").stdout) == (["stale", "stale"], "1\n")
    keyless("image", "build", *flags)
    assert (statuses(), keyless("run", *flags, "cat", "/version").stdout) == (["ready", "ready"], "2\n")
    assert [
        "building" in keyless("image", "build", *flags, *force).stderr for force in ([], ["--force"])
    ] == [False, True]
    assert unique in keyless("image", "ls").stdout


@pytest.mark.parametrize(("outages", "code"), [(2, 0), (3, 3)])
def test_a_failing_registry_is_tried_three_times(outages, code, publish, registry, unique):
    class Flaky(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/v2/":
                attempts.append(self.path)
            upstream = HTTPConnection("127.0.0.1", registry)
            upstream.request(
                self.command,
                self.path,
                headers=dict(self.headers) | {"Accept": ",".join(self.headers.get_all("Accept", []))},
            )
            response = upstream.getresponse()
            self.send_response(503 if len(attempts) <= outages and self.path != "/v2/" else response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.read())

        do_HEAD = do_GET

    attempts = []
    publish(1)
    with serving(Flaky) as port:
        done = keyless("image", "build", "--image", f"127.0.0.1:{port}/{unique}", code=code)
        assert (len(attempts), done.stderr.count("tried again")) == (3, 2)
        assert (
            "tried again"
            not in keyless("image", "build", "--image", f"127.0.0.1:{port}/nonesuch", code=3).stderr
        )


def test_prune_spares_the_default_and_what_is_in_use(make_base, unique, engine, monkeypatch):
    async def prune():
        async with backends.connect(configure().settings) as backend:
            return await store.prune(backend.images, [], dry_run=False)

    async def only_this_tests(engine, everything=store.list_images):
        return [image for image in await everything(engine) if f"true {unique}" in image[1]]

    default, image = keyless("image", "ls", "--default").stdout.strip(), make_base(1)
    unused = keyless("image", "build", "--image", image, "--install", f"true {unique}").stdout.split()[0]
    listed = keyless("image", "prune", "--dry-run").stdout
    assert [name in listed for name in (unused, default, base.pin_of(configure().settings.base_image))] == [
        True,
        False,
        False,
    ]
    monkeypatch.setattr(store, "list_images", only_this_tests)
    with Sandbox(image=image, install=f"true {unique} in use"):
        assert [each.name for each, _ in trio.run(prune)] == [unused]
    assert engine.images(unused) == []
