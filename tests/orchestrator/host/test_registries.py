"""The package presets, with real clients and a company's mirrors."""

import gzip
import hashlib
import io
import json
import tarfile

import pytest

from keyless import Sandbox
from tests.support.api import replying, wheel
from tests.support.cli import keyless, last_rows
from tests.support.pki import KEY

MIRROR = "https://mirror.example.test"


@pytest.fixture(autouse=True)
def no_client_settings(monkeypatch, tmp_path):
    for name in (
        "PIP_INDEX_URL",
        "PIP_EXTRA_INDEX_URL",
        "UV_DEFAULT_INDEX",
        "UV_INDEX_URL",
        "npm_config_registry",
        "NPM_CONFIG_REGISTRY",
    ):
        monkeypatch.delenv(name, raising=False)
    for name in ("PIP_CONFIG_FILE", "NPM_CONFIG_USERCONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
        (tmp_path / name).touch()


def refusals():
    return [(row["method"], row["host"]) for row in last_rows() if row["verdict"] == "deny"]


@pytest.mark.parametrize("install", ["pip install -q", "uv venv -q; . .venv/bin/activate; uv pip install -q"])
def test_pip_follows_the_users_index_to_its_files(install, api, tmp_path, toolbox_image):
    (tmp_path / "PIP_CONFIG_FILE").write_text(f"\ufeff[global]\r\nIndex_URL = {MIRROR}/py/simple \r\n")
    page = b'<a href="https://files.example.test/p/tiny-1.0-py3-none-any.whl">tiny-1.0-py3-none-any.whl</a>'
    api.routes["/py/simple/tiny/"] = replying(
        gzip.compress(page), content_type="text/html", content_encoding="gzip"
    )
    api.routes["/p/tiny-1.0-py3-none-any.whl"] = replying(
        b"", 302, location="https://cdn.example.test/blob?signed=1"
    )
    api.routes["/blob"] = replying(wheel())
    script = f"""{install} --disable-pip-version-check tiny; python3 -m tiny
        curl -so /dev/null -d x {MIRROR}/py/simple/ --next -so /dev/null https://files.example.test/other \\
            --next -so /dev/null https://cdn.example.test/other"""
    done = keyless("run", "-p", api.policy({"use": "pip"}), "--image", toolbox_image, "sh", "-ec", script)
    assert done.stdout == "tiny works\n"
    assert refusals() == [
        ("POST", "mirror.example.test"),
        ("GET", "files.example.test"),
        ("GET", "cdn.example.test"),
    ]


def test_npm_installs_from_the_users_registries(api, tmp_path):
    (tmp_path / "NPM_CONFIG_USERCONFIG").write_text(
        f"registry={MIRROR}/npm/\n@acme:registry = https://me:hunter2@scoped.example.test/\n"
    )
    for name, place in (("plain", f"{MIRROR}/npm"), ("@acme/lib", "https://scoped.example.test")):
        manifest = {"name": name, "version": "1.0.0", "dist": {"tarball": f"{place}/{name}/-/a.tgz"}}
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
            entry = tarfile.TarInfo("package/package.json")
            entry.size = len(content := json.dumps(manifest).encode())
            archive.addfile(entry, io.BytesIO(content))
        path = f"{place.partition('.test')[2]}/{name}"
        about = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
        api.routes |= {
            path: replying(json.dumps(about).encode()),
            f"{path}/-/a.tgz": replying(buffer.getvalue()),
        }
    script = "npm i plain @acme/lib >&2; ls node_modules; env; cat /etc/keyless/npmrc"
    done = keyless("run", "-p", api.policy({"use": "npm"}), "sh", "-ec", script)
    assert (done.stdout.split()[:2], "hunter2" in done.stdout + done.stderr, refusals()) == (
        ["@acme", "plain"],
        False,
        [],
    )


@pytest.mark.parametrize(
    ("settings", "script", "credential"),
    [
        (f"registry={MIRROR}/\n//mirror.example.test/:_authToken=${{TOKEN}}", "npm view tiny", "Bearer "),
        (
            f"//mirror.example.test/:_auth=bWU6b2xkOng=\n@a:registry={MIRROR}",
            "env -i PATH=$PATH npm view @a/tiny",
            "me:",
        ),
        (
            "[global]\nindex-url=https://me:old@mirror.example.test/simple",
            "env -i HOME=/tmp pip download tiny",
            "me:",
        ),
        (
            f"[global]\nindex-url={MIRROR}/simple",
            "uv venv; env -i HOME=/tmp PATH=$PATH uv pip install tiny",
            "__token__:",
        ),
    ],
)
def test_a_client_offers_the_secret_that_is_bound_to_its_registry(
    settings, script, credential, api, tmp_path
):
    client = "npm" if "npm" in script else "pip"
    (tmp_path / {"npm": "NPM_CONFIG_USERCONFIG", "pip": "PIP_CONFIG_FILE"}[client]).write_text(settings)
    secrets = {
        name: {"to": "mirror.example.test"} for name in ("TOKEN", "UNMENTIONED")[: 1 + ("TOKEN" in settings)]
    }
    keys = {"TOKEN": KEY, "UNMENTIONED": "another-made-up-key"}
    done = keyless(
        "run", "-p", api.policy({"use": client, "secrets": secrets}), "sh", "-c", f"{script}; true", env=keys
    )
    assert (set(api.credentials()), "stays out" in done.stderr) == ({credential + KEY}, False)


def test_with_no_settings_the_clients_own_defaults_are_allowed(api):
    # A lookup gets a verdict and dials nothing.
    with Sandbox({"use": ["pip", "npm", "apt"]}) as box:
        script = """pip install --help | tr -d ' \\n' | grep -o 'default:\\?https://[^/]*' | head -1
            npm config get registry; apt-get --print-uris update | head -1"""
        hosts = [line.split("/")[2] for line in box.exec(script).stdout.decode().splitlines()]
        box.exec(["getent", "ahostsv4", *hosts, "other.example.test"])
        assert [row["verdict"] for row in box.egress()] == ["allow"] * 3 + ["deny"]


def test_apt_installs_from_the_images_sources(api, tmp_path, engine):
    (control := tmp_path / "deb" / "DEBIAN" / "control").parent.mkdir(parents=True)
    control.write_text(
        fields := "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: tiny\n"
    )
    with Sandbox(copy=tmp_path / "deb") as box:
        assert box.exec("chmod 755 DEBIAN; dpkg-deb -b . /tmp/tiny.deb").exit_code == 0
        package = box.read_file("/tmp/tiny.deb")
    index = (
        f"{fields}Filename: tiny.deb\nSize: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
    )
    api.routes |= {
        "*": replying(b"", 404),
        "/debian/Packages": replying(index.encode()),
        "/debian/tiny.deb": replying(package),
    }
    sources = "rm -f /etc/apt/sources.list.d/*; "
    sources += "echo 'deb [trusted=yes] http://mirror.example.test/debian /' >/etc/apt/sources.list"
    script = "apt-get update -qq >&2; apt-get install -y -qq tiny >&2; dpkg-query -W tiny"
    done = keyless(
        "run", "-p", api.policy({"use": "apt"}), "--install", sources, "--root", "sh", "-ec", script
    )
    assert (done.stdout, refusals()) == ("tiny\t1\n", [])
