"""Checks a log's chain and signatures, line by line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from keyless_gateway.audit.chain import HASH_FIELD, RECORDS_PER_CHECKPOINT, SUFFIX_BYTES, link, signed_text
from keyless_gateway.audit.files import MAX_LINE_BYTES, is_live, opened

_NUMBER = re.compile(rb'\{"n":(\d{1,18}),')
_SIGNED = (b'"type":"checkpoint"', b'"type":"seal"')


@dataclass(frozen=True)
class Verdict:
    state: Literal["sealed", "open", "unsealed", "tampered", "unverified"]
    message: str
    record: int  # the first bad one, or else how many there are
    may_be_foreign: bool = False  # its chain is whole, and no signature is by this key

    def __str__(self) -> str:
        return f"this log is {self.state.upper() if self.state == 'tampered' else self.state}: {self.message}"


class Chain:
    """With no key, signatures are not checked."""

    def __init__(self, path: Path, key: Ed25519PublicKey | None, *, is_ours: bool = False) -> None:
        """`is_ours`: it is known to have been signed with this key."""
        self._is_ours = is_ours
        self.offset = self.count = 0
        self.is_live = False
        self._path, self._key = path, key
        self._previous, self._signed = b"", 0
        self._is_sealed = self._is_torn = False
        self._fault: Verdict | None = None

    def lines(self) -> Iterator[tuple[bytes, bool]]:
        """Each, and whether it follows from the one before. It goes on from where the last call left off."""
        self.is_live, self._is_torn = is_live(self._path), False
        with opened(self._path) as file:
            file.seek(self.offset)
            while raw := file.readline(MAX_LINE_BYTES):
                if raw[-1] != 10 and len(raw) < MAX_LINE_BYTES and not self._is_sealed:
                    self._is_torn = self.is_live or not raw.endswith(b'"}')
                    if self._is_torn:
                        return
                self.offset += len(raw)
                line = raw.rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf")
                if line or not self._is_sealed:
                    yield line, self._take(line)

    def condemn(self, why: str, record: int) -> None:
        if not self._fault or self._fault.may_be_foreign:
            self._fault = Verdict("tampered", why, record)

    @property
    def verdict(self) -> Verdict:
        """On the lines so far."""
        count = self.count
        if self._fault:
            return self._fault
        if self._is_sealed and not self._key:
            return Verdict(
                "unverified", "this machine has no key to check its signatures with: pass --key", count
            )
        if self._is_sealed:
            return Verdict("sealed", f"all {count} records are as they were written", count)
        so_far = f"Its {count} records form a chain, and the first {self._signed} are signed"
        if self.is_live:
            return Verdict("open", f"its run is still going. {so_far}", count)
        where = "in the middle of a record" if self._is_torn else "with no seal"
        return Verdict(
            "unsealed", f"it ends {where}, so its run crashed or it was cut short. {so_far}", count
        )

    def _take(self, line: bytes) -> bool:
        self.count = number = self.count + 1
        if self._is_sealed:
            self.condemn(f"record {number} was added after the seal", number)
            return False
        previous, start = self._previous, b'{"n":%d,' % number
        self._previous = digest = link(previous, line[:-SUFFIX_BYTES])
        is_linked = line.endswith(b'%b%b"}' % (HASH_FIELD, digest))
        if not is_linked:
            self._previous = line[-66:-2] if line[-SUFFIX_BYTES:].startswith(HASH_FIELD) else previous
        if not (is_linked and line.startswith(start)):
            if not self._fault or self._fault.may_be_foreign:
                self.condemn(self._explain(line, number, previous), number)
        elif line.startswith(_SIGNED, len(start)):
            self._check_signature(line, number, previous)
        elif number % RECORDS_PER_CHECKPOINT == 2:
            self.condemn(f"the signature that belongs at record {number} was taken out", number)
        return is_linked

    def _check_signature(self, line: bytes, number: int, previous: bytes) -> None:
        self._is_sealed = b'"type":"seal"' in line
        if not self._key:
            return
        try:
            record = json.loads(line)
            self._key.verify(bytes.fromhex(record["signature"]), signed_text(record["type"], previous))
            if record.keys() != {"n", "type", "signature", "hash"}:
                raise ValueError
            self._signed, self._is_sealed = number, record["type"] == "seal"
        except (InvalidSignature, ValueError, KeyError, TypeError, RecursionError):
            first, other = (
                self._signed + 1,
                ", or it was signed with another key (see --key)" * (not self._signed),
            )
            why = f"records {first} to {number} were rewritten{other}"
            self._fault = self._fault or Verdict("tampered", why, first, not (self._signed or self._is_ours))

    def _explain(self, line: bytes, number: int, previous: bytes) -> str:
        start = b'{"n":%d,' % number
        with opened(self._path) as file:
            file.seek(self.offset)
            later = iter(lambda: file.readline(MAX_LINE_BYTES), b"")
            if not (match := _NUMBER.match(line)) or int(match[1]) == number:
                inserted = next(later, b"").startswith(start)
                return (
                    f"a line was inserted before record {number}"
                    if inserted
                    else f"record {number} was edited"
                )
            if link(previous, start + line[match.end() : -SUFFIX_BYTES]) in line:
                return f"record {number} was edited"
            if int(match[1]) < number:
                return f"record {int(match[1])} was repeated where record {number} belongs"
            if any(each.startswith(start) for each in later):
                return f"record {number} was reordered: record {int(match[1])} stands in its place"
        return f"record {number} was dropped: the next is {int(match[1])}"


def verify(path: Path, key: Ed25519PublicKey | None) -> Verdict:
    """It parses no row, and so is quicker than reading."""
    for _ in (chain := Chain(path, key)).lines():
        pass
    return chain.verdict
