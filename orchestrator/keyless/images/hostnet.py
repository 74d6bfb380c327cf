"""What a build needs to get through a company's proxy. None of it stays in the image."""

import os
import ssl
from pathlib import Path

import certifi

from keyless_certs.trust import BUNDLE_VARIABLES

FOLDER = "/keyless-build"
_BUNDLE = f"{FOLDER}/ca.pem"
_APT_CONFIG = f"{FOLDER}/apt.conf"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


def build_files() -> dict[str, bytes]:
    roots = Path(ssl.get_default_verify_paths().cafile or certifi.where()).read_bytes()
    return {_BUNDLE: roots, _APT_CONFIG: f'Acquire::https::CAInfo "{_BUNDLE}";\n'.encode()}


def build_variables() -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name.lower() in _PROXY_VARIABLES},
        **dict.fromkeys((*BUNDLE_VARIABLES, "NODE_EXTRA_CA_CERTS"), _BUNDLE),
        "APT_CONFIG": _APT_CONFIG,
        "DEBIAN_FRONTEND": "noninteractive",
    }
