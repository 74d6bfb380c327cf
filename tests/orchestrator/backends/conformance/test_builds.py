"""What a build's steps can reach, and what today's Dockerfiles ask for."""

import hashlib
import socket
import subprocess
from ipaddress import ip_address

import pytest

from keyless import BuildError, Sandbox
from keyless_gateway import handle
from tests.support.cli import json_lines, keyless
from tests.support.pki import HOST, KEY

pytestmark = pytest.mark.xdist_group("images")

START = "ARG KEYLESS_BASE\nFROM $KEYLESS_BASE\n"


def built(context, text, script, *flags, **options):
    (context / "Dockerfile").write_text(text)
    return keyless("run", "--dockerfile", context, *flags, "sh", "-ec", script, env={"TOKEN": KEY}, **options)


def rows_of_builds():
    logs = [each["run"] for each in json_lines("log", "ls", "--json") if each["command"].startswith("build")]
    return [row for log in logs for row in json_lines("log", log, "--json") if row["kind"] != "dns"]


@pytest.mark.parametrize("way", ["install", "dockerfile"])
def test_a_step_has_only_loopback_no_secret_and_a_log(way, api, context, unique):
    script = f"""(cat /sys/class/net/*/flags | grep -c '[13579bdf]$'; echo "[$TOKEN]"; curl -s https://{HOST}/open; \
        curl -so /dev/null -w '%{{http_code}} ' https://{HOST}/closed; \
        python3 -c 'import socket; socket.socket(40)' 2>&1 | grep -o PermissionError) >/seen # {unique}"""
    (context / "Dockerfile").write_text(f"{START}RUN {script}")
    policy = api.policy({"secrets": {"TOKEN": {"to": HOST}}, "deny": [{"host": HOST, "paths": ["/closed"]}]})
    flags = ["--install", script] if way == "install" else ["--dockerfile", context]
    seen = keyless("run", "-p", policy, *flags, "cat", "/seen", env={"TOKEN": KEY}).stdout
    assert seen.split() == ["1", "[]", "open", "403", "PermissionError"]
    assert [(row["phase"], row["path"], row["verdict"]) for row in rows_of_builds()] == [
        ("build", "/open", "allow"),
        ("build", "/closed", "deny"),
    ]


def test_of_private_addresses_only_the_hosts_own_registries_are_dialled(monkeypatch, unique):
    class Company:
        """Every name is private here, and nothing is ever connected."""

        async def resolve(self, host):
            asked.append(host)
            return [ip_address("10.1.0.0") + asked.index(host)]

        async def connect(self, address, port):
            dialled.append(asked[int(address) & 255])
            raise OSError("a fake")

    asked, dialled = [], []
    monkeypatch.setattr(handle, "SystemNetwork", Company)
    monkeypatch.setenv("PIP_INDEX_URL", "https://mirror.example.test/simple")
    script = f"""default=$(HOME=/nonexistent env -u NPM_CONFIG_REGISTRY npm config get registry); echo "npm=$default"
        for url in $default $PIP_INDEX_URL/a/ https://mirror.example.test/admin http://10.0.0.5/ https://wiki.example.test/
        do curl -so /dev/null $url; done; false {unique}"""
    with pytest.raises(BuildError, match=r"refused .*wiki\.example\.test \(private_address\)") as failure:
        Sandbox(install=script).start()
    assert dialled == [str(failure.value).rpartition("npm=")[2].split("/")[2], "mirror.example.test"]

    dialled.clear()
    sources = f"echo deb http://wiki.example.test/ / >/etc/apt/sources.list.d/a.list # {unique}"
    with Sandbox({"use": "apt"}, install=sources, root=True) as box:
        box.exec("apt-get update -o Acquire::Retries=0")
    assert (bool(dialled), "wiki.example.test" in asked, "wiki.example.test" in dialled) == (
        True,
        True,
        False,
    )


def test_a_dockerfile_cannot_send_the_engine_to_a_private_registry(context):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        said = built(context, f"FROM 127.0.0.1:{listener.getsockname()[1]}/a", "true", code=125).stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "pull it yourself" in said


def test_stages_here_documents_and_mounts(context, unique):
    (context / "lock").write_text("locked\n")
    text = f"""# syntax=docker/dockerfile:1
ARG KEYLESS_BASE
ARG WORD=global
FROM --platform=$BUILDPLATFORM $KEYLESS_BASE AS maker
ARG TARGETOS WORD
RUN <<EOF
mkdir /out; echo $TARGETOS $WORD >/out/a.txt # {unique}
ln -s a.txt /out/link; ln /out/a.txt /out/b.txt
EOF
FROM scratch AS plain
COPY --from=maker /out/b* /out/link /kept/
FROM $KEYLESS_BASE
WORKDIR /app
ENV A="two words" B=${{UNSET:-fallback}}
COPY --from=plain /kept .
COPY <<EOF <<'RAW' ./
$A
EOF
$A
RAW
RUN --mount=type=cache,target=/cache --mount=type=tmpfs,target=/scratch echo cached | tee /scratch/a >/cache/a
RUN --mount=type=cache,target=/cache --mount=target=/context --mount=source=lock,target=RAW \\
    --mount=from=maker,source=/out,target=/made cat /cache/a /context/lock RAW /made/a.txt >mounted
RUN <<EOF
#!/usr/bin/env python3
open("python", "w").write("%d%%\\n" % 42)
EOF
SHELL ["/bin/bash", "-c"]
RUN --network=none cat <<EOF >bash
${{BASH_VERSION:+bash}} [$WORD]
EOF
"""
    done = built(
        context,
        text,
        "cd /app; cat b.txt link EOF RAW mounted python bash; echo $B; find /cache /scratch /context /made -type f || :",
    )
    assert done.stdout.splitlines() == [
        *("linux global", "linux global", "two words", "$A", "cached", "locked", "locked", "linux global"),
        *("42%", "bash []", "fallback"),
    ]


def test_copy_and_add_put_files_where_docker_does(api, context, engine, unique):
    files = "mkdir -p root/bin deep/a; echo tool >root/bin/tool; echo 1 | tee 1.txt 2.txt deep/a/b; tar czf packed.tgz deep"
    subprocess.run(["sh", "-ec", files], cwd=context, check=True, capture_output=True, umask=0o022)
    digest = hashlib.sha256(b"open\n").hexdigest()
    text = f"""{START}LABEL test={unique}
COPY --link --chmod=750 root/ /
COPY --chown=sandbox *.txt none* /new/folder/
COPY ["1.txt", "/tmp"]
COPY deep /renamed
ADD packed.tgz /unpacked
ADD --checksum=sha256:{digest} https://{HOST}/open /new/
USER sandbox
WORKDIR /mine
RUN ["sh", "-c", "whoami >who"]
ENTRYPOINT ["echo"]
"""
    script = """stat -c '%n %U %a' /bin /usr/bin/tool /new/folder /new/folder/* /tmp /tmp/1.txt /new/open
        cat /renamed/a/b /unpacked/deep/a/b /mine/who"""
    assert built(context, text, script, "-p", api.policy({})).stdout.splitlines() == [
        *(
            "/bin root 777",
            "/usr/bin/tool root 750",
            "/new/folder sandbox 755",
            "/new/folder/1.txt sandbox 644",
        ),
        *(
            "/new/folder/2.txt sandbox 644",
            "/tmp root 1777",
            "/tmp/1.txt root 644",
            "/new/open root 600",
            "1",
            "1",
            "sandbox",
        ),
    ]
    config = engine.inspect_image(keyless("image", "build", context / "Dockerfile").stdout.split()[0])[
        "Config"
    ]
    assert [config.get(name) or None for name in ("User", "WorkingDir", "Entrypoint", "Cmd")] == [
        "sandbox",
        "/mine",
        ["echo"],
        None,
    ]
    (context.parent / "outside").write_text("private")
    (context / "link").symlink_to(context.parent / "outside")
    for source in ("../outside", "link"):
        assert f"there is no {source}" in built(context, f"{START}COPY {source} /", "true", code=125).stderr


def test_a_later_change_does_not_run_an_earlier_step_again(context, unique):
    def run(content):
        (context / "code").write_text(content)
        text = f"{START}COPY lock /\nRUN date +%N >/first # {unique}\nCOPY code /\nRUN cp /code /second"
        return built(context, text, "cat /first /second").stdout.split()

    (context / "lock").write_text("1")
    first, _ = run("a")
    assert run("b") == [first, "b"]
    (context / "lock").write_text("2")
    assert run("b")[0] != first


def test_a_shared_step_carries_nothing_of_another_dockerfile(context, unique):
    rest = f"WORKDIR /{unique}\nRUN --mount=type=tmpfs,target=/t true"
    assert built(context, f"{START}ENV PLANT=yes\n{rest}", "echo [$PLANT]").stdout == "[yes]\n"
    assert built(context, f"{START}{rest} again", "echo [$PLANT]").stdout == "[]\n"


def test_an_ignore_file_can_list_what_to_keep(context, unique):
    for name in ("src/deep/a.py", "src/deep/b.py", "sub/c"):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).touch()
    (context / ".dockerignore").write_text("*\n.*\n!src/deep/a.py\n!sub\n")
    text = f"{START}RUN mkdir -p /app/sub # {unique}\nCOPY --chown=7 . /app"
    found = built(
        context, text, "cd /app; find . -type f ! -name .dockerignore | sort; stat -c %u sub"
    ).stdout
    assert found.split() == ["./src/deep/a.py", "./sub/c", "7"]


def test_the_default_image_has_what_a_day_needs():
    script = "echo 'int main() {}' >a.c; make -s a; ./a; for each in gh uv less nano vi; do $each --version; done >&2"
    assert keyless("run", "sh", "-ec", f"{script}; echo fine").stdout == "fine\n"
