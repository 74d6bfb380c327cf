"""Reads the refs at the start of a git push, and says no to one in a way that git prints."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from keyless_gateway import limits
from keyless_gateway.admission.actions import paths_of
from keyless_gateway.admission.facts import UNREADABLE, Facts
from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Enough, Inspector, Submission
from keyless_policies.conditions import DELETED, PUSH

if TYPE_CHECKING:
    from mitmproxy.http import Request as Head

_LENGTH = re.compile(rb"[0-9a-fA-F]{4}")
_ID = rb"[0-9a-fA-F]{40}(?:[0-9a-fA-F]{24})?"
_COMMAND = re.compile(rb"%b (%b) (.*)" % (_ID, _ID), re.DOTALL)
_SHALLOW = re.compile(rb"shallow %b" % _ID)
# As git-check-ref-format has it.
_NO_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$")
_MOST_ON_A_BAND = 990
_MOST_RECORDED = 1000


class _Lines:
    """The pkt-lines before the first flush."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.is_whole = False
        self._position = 0

    def __call__(self, data: bytes | bytearray) -> bool:
        """Whether more data would change nothing."""
        while len(data) >= (start := self._position + 4):
            length = int(data[self._position : start], 16) if _LENGTH.match(data, self._position) else 1
            if length < 4 or len(self.lines) > limits.PUSHED_REFS:
                self.is_whole = length == 0
                return True
            if len(data) < self._position + length:
                break
            self._position += length
            self.lines.append(bytes(data[start : self._position]))
        return False


def read_push(start: bytes) -> tuple[frozenset[str], frozenset[str]]:
    """Its refs and its capabilities. Raises ValueError."""
    (reader := _Lines())(start)
    if not reader.is_whole:
        raise ValueError(f"it does not start with a whole list of up to {limits.PUSHED_REFS} refs")
    commands, capabilities, lines = list[bytes](), set[bytes](), iter(reader.lines)
    for line in lines:
        text, _, abilities = line.removesuffix(b"\n").partition(b"\0")
        capabilities.update(abilities.split())
        if text.removesuffix(b"\n") == b"push-cert":
            certificate = b"".join(iter(lambda: next(lines, b"push-cert-end\n"), b"push-cert-end\n"))
            if b"\0" in certificate:
                raise ValueError("its certificate is not text")
            commands += filter(_COMMAND.match, certificate.split(b"\n"))
        elif not _SHALLOW.fullmatch(text):
            commands.append(text)
    refs = set()
    for command in map(_COMMAND.fullmatch, commands):
        if not command or _NO_REF.search(ref := command[2].decode()) or not ref.startswith("refs/"):
            raise ValueError("one of its commands names no valid ref")
        refs.add(DELETED * (not int(command[1], 16)) + ref)
    return frozenset(refs), frozenset(each.decode("latin-1") for each in capabilities)


def report(facts: Facts, message: str) -> bytes | None:
    """Git shows only the status of any other refusal. None if it would not read this."""
    refs, abilities = dict(facts.found).get(PUSH), facts.push_capabilities
    if not refs or abilities.isdisjoint({"report-status", "report-status-v2"}):
        return None
    why = " ".join(message.split())[:_MOST_ON_A_BAND].encode()
    refused = (_line(b"ng %b %b\n" % (ref.removeprefix(DELETED).encode(), why)) for ref in sorted(refs))
    status = b"".join([_line(b"unpack ok\n"), *refused, b"0000"])
    if "side-band-64k" not in abilities:
        return status
    pieces = (status[start : start + _MOST_ON_A_BAND] for start in range(0, len(status), _MOST_ON_A_BAND))
    return b"".join([*(_line(b"\1" + piece) for piece in pieces), b"0000"])


def _line(payload: bytes) -> bytes:
    return b"%04x%b" % (len(payload) + 4, payload)


def _is_push(case: Case) -> bool:
    """Servers go by the path, the query or the type."""
    request = case.request
    if not case.facts.has_body:
        return False
    texts = [case.facts.content_type, request.path, *(paths_of(request) if "%" in request.path else ())]
    return any("receive-pack" in text.lower() for text in texts)


class _Push(Inspector):
    name = PUSH
    judges = True

    def wants_request(self, case: Case) -> bool:
        return super().wants_request(case) or _is_push(case)

    def needs_body(self, case: Case, head: "Head") -> bool:
        return False

    def start_needed(self, case: Case) -> Enough | None:
        return _Lines() if _is_push(case) else None

    def facts_from(self, case: Case, submission: Submission, facts: Facts) -> Facts:
        try:
            refs, capabilities = read_push(submission.start) if _is_push(case) else (frozenset(), frozenset())
        except ValueError as error:
            return self.with_found(facts, frozenset({f"{UNREADABLE}{error}"[:200]}))
        return replace(self.with_found(facts, refs), push_capabilities=capabilities)

    def row_fields(self, named: frozenset[str] | None, facts: Facts) -> dict[str, object]:
        refs = sorted(each[:500] for each in dict(facts.found)[PUSH] if each[0] != UNREADABLE)
        more = [f"and {len(refs) - _MOST_RECORDED} more"] * (len(refs) > _MOST_RECORDED)
        options = {"push_options": True} if "push-options" in facts.push_capabilities else {}
        return {"refs": refs[:_MOST_RECORDED] + more, **options} if refs else {}


GIT_PUSH = _Push()
