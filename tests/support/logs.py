"""Audit logs made without a sandbox."""

from contextlib import closing, contextmanager
from itertools import count

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from keyless.host import runs
from keyless.spec.settings import configure
from keyless_gateway import signing_key
from keyless_gateway.audit.chain import HASH_FIELD, SUFFIX_BYTES, link
from keyless_gateway.audit.writer import AuditLog, now

SIGNER = Ed25519PrivateKey.from_private_bytes(bytes(32))
_ids = count(1)
_ROW = {
    "sandbox": "box",
    "phase": "main",
    "kind": "http",
    "port": 443,
    "method": "GET",
    "path": "/",
    "tls": True,
}
_ENDED = {"status": 200, "sent": 0, "received": 10, "ms": 1.0, "scrubbed": 0, "secrets": []}


def log_at(path, **options):
    return AuditLog(path, {}, SIGNER, **options)


@contextmanager
def new_run(**about):
    where = runs.recording(configure().settings, runs.new_run_id(), None, "box", about)
    with closing(AuditLog(where.path, where.about, signing_key(where.keys))) as log:
        yield log


def add(log, host="a.test", reason="allowed_by_rule", *, record="row", **fields):
    verdict = "allow" if reason.startswith("allowed") else "deny"
    row = {
        "type": record,
        "time": now(),
        "id": next(_ids),
        **_ROW,
        "host": host,
        "verdict": verdict,
        "reason": reason,
    }
    log.write(
        {
            **row,
            **(_ENDED if record == "row" else {}),
            **({"status": 403} if verdict == "deny" else {}),
            **fields,
        }
    )
    return row["id"]


def add_many(log, requests, hosts):
    """A tenth of them are refused."""
    for number in range(requests):
        add(
            log,
            f"h{number % hosts}.test",
            "allowed_by_rule" if number % 10 else "not_allowed",
            path=f"/{number}",
        )


def _chained_anew(lines):
    previous = b""
    for line in lines:
        previous = link(previous, body := line[:-SUFFIX_BYTES])
        yield b'%b%b%b"}' % (body, HASH_FIELD, previous)


def _edited(lines):
    return [line.replace(b"h1.test", b"ok.test") for line in lines]


# For a log from `add_many`, with the verdict that each must get.
TAMPERINGS = {
    "edited": (_edited, "tampered"),
    "chained anew": (lambda lines: _chained_anew(_edited(lines)), "tampered"),
    "unsigned": (
        lambda lines: _chained_anew(
            [
                lines[0],
                *(b'{"n":%d,%b' % (at, line.partition(b",")[2]) for at, line in enumerate(lines[2:-1], 2)),
            ]
        ),
        "tampered",
    ),
    "all anew": (
        lambda lines: _chained_anew([lines[0].replace(b"keyless", b"other"), *lines[1:]]),
        "tampered",
    ),
    "dropped": (lambda lines: lines[:3] + lines[4:], "tampered"),
    "no header": (lambda lines: lines[1:], "tampered"),
    "reordered": (lambda lines: [*lines[:2], lines[3], lines[2], *lines[4:]], "tampered"),
    "broken": (lambda lines: [*lines[:3], lines[3][:40], *lines[4:]], "tampered"),
    "added": (lambda lines: [*lines, lines[3]], "tampered"),
    "cut": (lambda lines: lines[:-1], "unsealed"),
}


def tamper(path, kind):
    path.write_bytes(b"\n".join(TAMPERINGS[kind][0](path.read_bytes().splitlines())) + b"\n")
