"""The files and variables that make a sandbox's clients trust its authority beside the public roots."""

import base64
import json
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, pkcs12

from keyless_certs import nss

BUNDLE = "/etc/keyless/ca-bundle.pem"
AUTHORITY = "/etc/keyless/ca.pem"
JAVA_STORE = "/etc/keyless/truststore.p12"

BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
_BROWSER_POLICIES = ("/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing", "/etc/opt/edge")
_FIREFOX_POLICY = "/etc/firefox/policies/policies.json"
_NSS_FOLDER = "/etc/keyless/nssdb"
# For the builds of Chromium that read no policy. The user's own database stays theirs, and ours is loaded beside it.
HOME_FILES = {
    ".pki/nssdb/pkcs11.txt": (
        f"library=libsoftokn3.so\nname=keyless\nparameters=configdir='sql:{_NSS_FOLDER}' flags=readOnly\n\n"
    ).encode()
}
VARIABLES = {
    **dict.fromkeys(BUNDLE_VARIABLES, BUNDLE),
    **dict.fromkeys(
        ("HTTPLIB2_CA_CERTS", "CARGO_HTTP_CAINFO", "NIX_SSL_CERT_FILE", "CONDA_SSL_VERIFY"), BUNDLE
    ),
    **dict.fromkeys(("NODE_EXTRA_CA_CERTS", "DENO_CERT"), AUTHORITY),
    "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={JAVA_STORE}",
}


def trust_files(authorities_pem: bytes) -> dict[str, bytes]:
    """What to copy into a sandbox, by absolute path."""
    roots_pem, roots = _public_roots()
    bundle = authorities_pem + roots_pem
    encoded = [
        base64.b64encode(each.public_bytes(Encoding.DER)).decode()
        for each in x509.load_pem_x509_certificates(authorities_pem)
    ]
    browsers = json.dumps({"CACertificates": encoded}).encode()
    return {
        **{f"{folder}/policies/managed/keyless.json": browsers for folder in _BROWSER_POLICIES},
        _FIREFOX_POLICY: json.dumps({"policies": {"Certificates": {"Install": [AUTHORITY]}}}).encode(),
        **{f"{_NSS_FOLDER}/{name}": content for name, content in nss.databases(authorities_pem).items()},
        BUNDLE: bundle,
        AUTHORITY: authorities_pem,
        JAVA_STORE: java_store(authorities_pem, roots),
        "/etc/ssl/certs/ca-certificates.crt": bundle,
        # update-ca-certificates rebuilds the system bundle from here.
        "/usr/local/share/ca-certificates/keyless.crt": authorities_pem,
    }


def java_store(authorities_pem: bytes, roots: Sequence[x509.Certificate] = ()) -> bytes:
    certificates = [*x509.load_pem_x509_certificates(authorities_pem), *roots]
    entries = [pkcs12.PKCS12Certificate(item, b"ca-%d" % index) for index, item in enumerate(certificates)]
    return pkcs12.serialize_java_truststore(entries, NoEncryption())


@cache
def _public_roots() -> tuple[bytes, list[x509.Certificate]]:
    pem = Path(certifi.where()).read_bytes()
    with warnings.catch_warnings(action="ignore"):  # a few old roots have a serial number of zero
        return pem, x509.load_pem_x509_certificates(pem)
