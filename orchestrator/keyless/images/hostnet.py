"""What a build needs to get through a company's proxy and to its mirrors. None of it stays in the image."""

import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import certifi

from keyless.host import registries
from keyless_certs.trust import BUNDLE_VARIABLES

FOLDER = "/keyless-build"
_TRUST_VARIABLES = (*BUNDLE_VARIABLES, "NODE_EXTRA_CA_CERTS")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_APT_CONFIG = 'Acquire::https::CAInfo "{}/ca.pem"; Acquire::Retries "2";\n'
_VARIABLE_BYTES = 120_000  # Linux limits each to 128 KiB

# A Dockerfile has no way to be lent a file. But builders pass the proxy arguments to each RUN, and keep them
# out of the image and its history, so the two that nothing uses carry a script and the certificates.
RUN_PREFIX = 'eval "$FTP_PROXY"; '


def build_files(host: Mapping[str, str]) -> dict[str, bytes]:
    return {
        f"{FOLDER}/ca.pem": "".join(_roots(host)).encode(),
        f"{FOLDER}/apt.conf": _APT_CONFIG.format(FOLDER).encode(),
    }


def build_variables(host: Mapping[str, str]) -> dict[str, str]:
    return {
        **_proxy_variables(host),
        **registries.client_variables("pip", host),
        **registries.client_variables("npm", host),
        **_trust_variables(FOLDER),
        "DEBIAN_FRONTEND": "noninteractive",
    }


def dockerfile_arguments(host: Mapping[str, str]) -> dict[str, str]:
    roots, folder = "".join(_roots(host))[: 2 * _VARIABLE_BYTES], "/dev/shm"
    roots = roots[: roots.rfind("-----BEGIN")] if len(roots) == 2 * _VARIABLE_BYTES else roots
    exports = " ".join(f"{name}={value}" for name, value in _trust_variables(folder).items())
    script = (
        f"""printf %s '{roots[:_VARIABLE_BYTES]}'"$ftp_proxy" >{folder}/ca.pem; unset FTP_PROXY ftp_proxy; """
        f"printf %s '{_APT_CONFIG.format(folder)}' >{folder}/apt.conf; export {exports}"
    )
    return {**_proxy_variables(host), "FTP_PROXY": script, "ftp_proxy": roots[_VARIABLE_BYTES:]}


def needs_loopback(host: Mapping[str, str]) -> bool:
    urls = [url for name, url in _proxy_variables(host).items() if name.lower() != "no_proxy"]
    hosts = {urlsplit(url if "//" in url else f"//{url}").hostname for url in urls}
    return bool(hosts & {"localhost", "127.0.0.1", "::1"})


def _proxy_variables(host: Mapping[str, str]) -> dict[str, str]:
    given = {
        name.lower(): value for name, value in host.items() if name.lower() in _PROXY_VARIABLES and value
    }
    return {spelling: value for name, value in given.items() for spelling in (name, name.upper())}


def _trust_variables(folder: str) -> dict[str, str]:
    return {**dict.fromkeys(_TRUST_VARIABLES, f"{folder}/ca.pem"), "APT_CONFIG": f"{folder}/apt.conf"}


def _roots(host: Mapping[str, str]) -> list[str]:
    """Every certificate that the host's tools trust, with those that are not public first."""

    def read(path: str | None) -> list[str]:
        with suppress(OSError):
            text = Path(path or os.devnull).read_text(errors="replace")
            return [found + "\n" for found in _CERTIFICATE.findall(text)]
        return []

    paths = dict.fromkeys([ssl.get_default_verify_paths().cafile, *map(host.get, _TRUST_VARIABLES)])
    public = read(certifi.where())
    return [*dict.fromkeys(each for path in paths for each in read(path) if each not in public), *public]
