"""The files and variables that make a sandbox's clients trust its authority beside the public roots."""

import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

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
VARIABLES = {
    **dict.fromkeys(BUNDLE_VARIABLES, BUNDLE),
    "NODE_EXTRA_CA_CERTS": AUTHORITY,
    "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={JAVA_STORE}",
}


def trust_files(authorities_pem: bytes) -> dict[str, bytes]:
    """What to copy into a sandbox, by absolute path."""
    roots_pem, roots = _public_roots()
    bundle = authorities_pem + roots_pem
    return {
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
