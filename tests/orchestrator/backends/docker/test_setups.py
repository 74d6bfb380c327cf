"""Set-ups that this machine lacks, played by a real engine whose answers are changed."""

import io
import json
import ssl

import docker
import pytest
import trio

from keyless import BuildError, EngineError, Sandbox, WorkspaceError, backends
from keyless.host.progress import Progress
from keyless.spec.settings import configure
from keyless_gateway import tls
from tests.support.cli import keyless
from tests.support.servers import free_port


@pytest.fixture
def pretend(monkeypatch):
    honest = docker.APIClient.info
    return lambda **facts: monkeypatch.setattr(docker.APIClient, "info", lambda api: honest(api) | facts)


def with_images(work):
    async def run():
        async with backends.connect(configure().settings) as backend:
            await work(backend.images)

    trio.run(run)


def test_a_snap_is_named(pretend):
    pretend(DockerRootDir="/var/snap/docker/common/var-lib-docker")
    with pytest.raises(EngineError, match="is a snap"):
        with_images(None)


def test_with_userns_remap_a_mount_is_refused_and_a_copy_works(pretend, project, engine, monkeypatch):
    monkeypatch.setenv(
        "DOCKER_HOST", "unix:///var/run/../run/docker.sock"
    )  # so that no earlier connection is used
    pretend(SecurityOptions=["name=userns"])
    with pytest.raises(WorkspaceError, match="userns-remap"):
        Sandbox(mount=project).start()
    with Sandbox(copy=project) as box:
        assert (box.read_file("code"), engine.inspect_container(f"keyless-{box.id}-net")["Mounts"]) == (
            b"one\n",
            [],
        )


def test_selinux_labels_are_off_only_for_a_mount(project, engine, box):
    with Sandbox(mount=project) as mounted:
        configs = [engine.inspect_container(f"keyless-{each.id}")["HostConfig"] for each in (box, mounted)]
    assert ["label=disable" in config["SecurityOpt"] for config in configs] == [False, True]


def test_an_error_that_has_only_its_detail_is_an_error(monkeypatch):
    event = {"errorDetail": {"message": "denied for a reason"}}
    monkeypatch.setattr(docker.APIClient, "pull", lambda *_, **__: [event])
    monkeypatch.setattr(docker.APIClient, "import_image_from_data", lambda *_: json.dumps(event))
    with pytest.raises(BuildError, match="for a reason"):
        with_images(lambda images: images.pull("127.0.0.1:1/a", Progress()))
    with pytest.raises(EngineError, match="for a reason"):
        with_images(lambda images: images.load(io.BytesIO(), "a"))


def test_a_missing_credential_helper_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"credsStore": "nonesuch"}')
    env = {"DOCKER_CONFIG": str(tmp_path)}
    said = keyless("image", "build", "--image", f"127.0.0.1:{free_port()}/a", env=env, code=3).stderr
    assert ("credsStore" in said, "cannot pull" in said, "Traceback" in said) == (True, True, False)
    assert "docker-credential-nonesuch is missing" in keyless("doctor", env=env).stdout


def test_a_python_with_no_roots_gets_the_public_ones(monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.setenv(name, "/nonexistent")
    assert ssl.create_default_context().cert_store_stats()["x509_ca"] == 0
    assert tls.upstream_context.__wrapped__(None, ("h2",)).cert_store_stats()["x509_ca"] > 50
