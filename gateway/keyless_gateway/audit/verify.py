"""Checks a log's chain and signatures."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from keyless_gateway.audit import chain
from keyless_gateway.audit.reader import MAX_LINE_BYTES, is_live, read_lines

_NUMBER = re.compile(rb'\{"n":(\d{1,18}),')
_SIGNED = (b'"type":"checkpoint"', b'"type":"seal"')


@dataclass(frozen=True)
class Verdict:
    state: Literal["sealed", "open", "unsealed", "tampered"]
    message: str
    record: int  # the first bad one, or else how many there are


def verify(path: Path, key: Ed25519PublicKey) -> Verdict:
    live, lines = is_live(path), read_lines(path)
    previous, count, signed, sealed, torn = b"", 0, 0, False, False
    for raw in lines:
        line, number = raw.rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf"), count + 1
        if sealed:
            if line:
                return Verdict("tampered", f"record {number} was added after the seal", number)
            continue
        start, body = b'{"n":%d,' % number, line[: -chain.SUFFIX_BYTES]
        digest = chain.link(previous, body)
        if not line.startswith(start) or line[len(body) :] != b'%b%b"}' % (chain.HASH_FIELD, digest):
            if torn := not raw.endswith((b"\n", b'"}')) and len(raw) < MAX_LINE_BYTES:
                break
            return Verdict("tampered", _explain(line, number, previous, lines), number)
        if line.startswith(_SIGNED, len(start)):
            try:
                record = json.loads(line)
                key.verify(bytes.fromhex(record["signature"]), chain.signed_text(record["type"], previous))
                if record.keys() != {"n", "type", "signature", "hash"}:
                    raise ValueError
            except (InvalidSignature, ValueError, KeyError, TypeError, RecursionError):
                other = "" if signed else ", or it was signed with another key (see --key)"
                return Verdict(
                    "tampered", f"records {signed + 1} to {number} were rewritten{other}", signed + 1
                )
            signed, sealed = number, record["type"] == "seal"
        previous, count = digest, number
    if sealed:
        return Verdict("sealed", f"all {count} records are as they were written", count)
    so_far = f"Its {count} records form a chain, and the first {signed} are signed"
    if live:
        return Verdict("open", f"its run is still going. {so_far}", count)
    where = "in the middle of a record" if torn else "with no seal"
    return Verdict("unsealed", f"it ends {where}, so its run crashed or it was cut short. {so_far}", count)


def _explain(line: bytes, number: int, previous: bytes, later: Iterator[bytes]) -> str:
    start = b'{"n":%d,' % number
    if not (match := _NUMBER.match(line)) or int(match[1]) == number:
        inserted = next(later, b"").startswith(start)
        return f"a line was inserted before record {number}" if inserted else f"record {number} was edited"
    if chain.link(previous, start + line[match.end() : -chain.SUFFIX_BYTES]) in line:
        return f"record {number} was edited"
    if int(match[1]) < number:
        return f"record {int(match[1])} was repeated where record {number} belongs"
    if any(each.startswith(start) for each in later):
        return f"record {number} was reordered: record {int(match[1])} stands in its place"
    return f"record {number} was dropped: the next is {int(match[1])}"
