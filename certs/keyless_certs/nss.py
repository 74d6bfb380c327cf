"""An NSS database that trusts some authorities, as Chromium reads on Linux."""

import sqlite3
from contextlib import closing

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

# Each column is a PKCS #11 attribute, by its number.
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _MODIFIABLE = "a0", "a1", "a2", "a3", "a11", "a170"
_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID = "a80", "a81", "a82", "a101", "a102"
_SERVER_AUTH, _OTHER_USES = "ace536358", ("ace536359", "ace53635a", "ace53635b")
_STEP_UP, _SHA1, _MD5 = "ace536360", "ace5363b4", "ace5363b5"
_CERTIFICATE, _TRUST, _X509 = (number.to_bytes(4) for number in (1, 0xCE534353, 0))
_TRUSTED_DELEGATOR, _MUST_VERIFY = (number.to_bytes(4) for number in (0xCE534352, 0xCE534353))


def databases(authorities_pem: bytes) -> dict[str, bytes]:
    """Its files, by name."""
    rows = [row for each in x509.load_pem_x509_certificates(authorities_pem) for row in _objects(each)]
    return {"cert9.db": _database("nssPublic", rows), "key4.db": _database("nssPrivate", [])}


def _objects(certificate: x509.Certificate) -> list[dict[str, bytes]]:
    serial = certificate.serial_number.to_bytes(certificate.serial_number.bit_length() // 8 + 1)
    common = {
        _TOKEN: b"\1",
        _PRIVATE: b"\0",
        _MODIFIABLE: b"\1",
        _LABEL: b"keyless",
        _ISSUER: certificate.issuer.public_bytes(),
        _SERIAL: bytes([2, len(serial)]) + serial,
    }
    own = {
        _CLASS: _CERTIFICATE,
        _TYPE: _X509,
        _VALUE: certificate.public_bytes(Encoding.DER),
        _SUBJECT: certificate.subject.public_bytes(),
        _ID: x509.SubjectKeyIdentifier.from_public_key(certificate.public_key()).digest,
    }
    trust = {
        _CLASS: _TRUST,
        _SERVER_AUTH: _TRUSTED_DELEGATOR,
        **dict.fromkeys(_OTHER_USES, _MUST_VERIFY),
        _STEP_UP: b"\0",
        _SHA1: certificate.fingerprint(hashes.SHA1()),
        _MD5: certificate.fingerprint(hashes.MD5()),
    }
    return [common | own, common | trust]


def _database(table: str, rows: list[dict[str, bytes]]) -> bytes:
    columns = sorted({_CLASS, *(column for row in rows for column in row)})
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(
            f"CREATE TABLE {table} (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {', '.join(columns)})"
        )
        values = [[number, *map(row.get, columns)] for number, row in enumerate(rows, 1)]
        database.executemany(f"INSERT INTO {table} VALUES (?{', ?' * len(columns)})", values)
        database.commit()
        return database.serialize()
