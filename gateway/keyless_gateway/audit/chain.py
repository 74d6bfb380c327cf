"""How a record is tied to the one before it, and how a log is signed."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from keyless_gateway.errors import AuditError

RECORDS_PER_CHECKPOINT = 1000  # the first is record 2
HASH_FIELD = b',"hash":"'
SUFFIX_BYTES = len(HASH_FIELD) + 64 + len(b'"}')


def link(previous: bytes, body: bytes) -> bytes:
    """A line's hash. Its body is all of the line before the hash field."""
    return hashlib.sha256(previous + body).hexdigest().encode()


def signed_text(record_type: str, previous: bytes) -> bytes:
    """The type is part of it, so that a checkpoint cannot pass for a seal."""
    return b"keyless audit log 1 %b %b" % (record_type.encode(), previous)


def signing_key(folder: Path) -> Ed25519PrivateKey:
    """Made on first use."""
    path = folder / "audit.key"
    try:
        if not path.exists():
            plain = (
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file, suppress(FileExistsError):
                file.write(Ed25519PrivateKey.generate().private_bytes(*plain))
                os.fsync(file.fileno())
                path.hardlink_to(file.name)  # if two runs start at once, the first one's key stays
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except OSError as error:
        raise AuditError(f"cannot use the signing key {path}: {error.strerror}") from None
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise AuditError(f"{path} is not an Ed25519 key: restore it, or move it away to get a new one")
    return key


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    ).decode()


def read_public_key(path: Path) -> Ed25519PublicKey:
    try:
        with path.open("rb") as file:
            key = serialization.load_pem_public_key(file.read(4096).removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise AuditError(f"{path} is not an Ed25519 public key in PEM form: `keyless log key` prints one")
    return key
