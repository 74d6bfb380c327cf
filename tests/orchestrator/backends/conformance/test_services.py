"""Companions are on the sandbox's network, confined as it is, and end with it."""

import pytest
import trio

from keyless import ContainerProvider, Sandbox, SetupError
from keyless.images import recipes
from keyless.spec.settings import configure
from tests.support import toolbox
from tests.support.pki import HOST, KEY
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def image():
    return trio.run(toolbox.build, None, recipes.default(configure().settings))


def test_services_start_in_order_and_have_only_the_secrets_that_they_name(policy, api, image, engine):
    serve = "sleep 1; cd /data; exec python3 -m http.server 80"
    services = {
        "web": {
            "image": image,
            "command": ["sh", "-c", serve],
            "user": "10001",
            "healthcheck": {"test": "curl -f localhost/seeded"},
            "depends_on": {"seed": {"condition": "service_completed_successfully"}},
            "volumes": ["data:/data"],
            "networks": {"default": {"aliases": ["www.internal"]}},
        },
        "seed": {
            "image": image,
            "command": "sh -c 'sleep 1; echo seeded >/data/seeded'",
            "volumes": ["data:/data"],
        },
        "mcp": {"image": image, "command": "python3 -m http.server 81", "expose": [81], "secrets": ["TOKEN"]},
    }
    with Sandbox(policy, services=services, environ={"TOKEN": KEY}) as box:
        assert (
            box.exec("curl -s web/seeded www.internal/seeded; curl -so /dev/null mcp:81").stdout
            == b"seeded\n" * 2
        )
        placeholder = box.exec("printf $TOKEN").stdout
        everything = box.exec(
            "id -u; env; cat /etc/keyless/* /etc/gitconfig; ls /sys/class/net", service="web"
        ).stdout
        assert (everything[:6], placeholder in everything, b"eth" in everything.split()[-1]) == (
            b"10001\n",
            False,
            False,
        )
        fetch = f'curl -sH "Authorization: $TOKEN" https://{HOST}/; curl -so /dev/null https://other.example.test/'
        assert box.exec(fetch, service="mcp").stdout == b"hello\n"
        assert [(row["host"], row["verdict"]) for row in box.egress() if row["kind"] == "http"] == [
            (HOST, "allow"),
            ("other.example.test", "deny"),
        ]
    assert engine.containers(all=True, filters={"name": box.id}) == []
    assert not engine.volumes({"name": f"keyless-{box.id}"})["Volumes"]


def test_a_service_that_fails_stops_the_start_with_its_last_words(image):
    with pytest.raises(SetupError, match=r"db exited with 3.*\n.*set a password"):
        Sandbox(
            services={"db": {"image": image, "command": "sh -c 'echo set a password; exit 3'", "expose": 1}}
        ).start()
    check = {"test": "echo not yet; false", "interval": "100ms", "timeout": "1s", "retries": 2}
    with pytest.raises(
        SetupError, match=r"db was not ready after 0\.2 s, as its health check fails: not yet"
    ):
        Sandbox(services={"db": {"image": image, "command": "sleep 600", "healthcheck": check}}).start()


def test_services_and_their_volumes_end_with_an_owner_that_is_killed(background, image, engine, tmp_path):
    (tmp_path / "compose.yaml").write_text(
        f"services: {{db: {{image: '{image}', command: sleep 600, volumes: [a:/a]}}}}"
    )
    owner = background("echo ready; sleep 600", "--compose", tmp_path)
    (volume,) = (
        each["Name"]
        for each in engine.inspect_container(owner.containers()["service"])["Mounts"]
        if each["Destination"] == "/a"
    )
    owner.kill()
    owner.wait_until_nothing_is_left()
    eventually(lambda: not engine.volumes({"name": volume})["Volumes"])


def test_a_named_sandbox_keeps_its_home_and_its_services_volumes_until_it_is_removed(
    image, engine, named_removed, unique
):
    provider = ContainerProvider(
        services={"db": {"image": image, "command": "sleep 600", "volumes": "/data"}}
    )
    for count in (b"1\n", b"2\n"):
        box = provider.acquire(unique)
        assert box.exec("echo >>/data/starts; wc -l </data/starts", service="db").stdout == count
        assert box.exec("echo >>~/starts; wc -l <~/starts").stdout == count
        provider.release(unique)
    provider.destroy(unique)
    assert not engine.volumes({"name": f"keyless-{unique}"})["Volumes"]
