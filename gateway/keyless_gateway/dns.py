"""Answers a sandbox's DNS queries without asking anyone.

The question is copied, not decoded: mitmproxy's parser rejects valid names that IDNA 2003 cannot spell.
"""

import struct
from ipaddress import IPv4Address

from keyless_gateway.errors import AuditError, fault
from keyless_gateway.session import Session
from keyless_gateway.streams import ByteStream
from keyless_policies.decide import deny
from keyless_policies.hosts import canonical_host
from keyless_policies.reasons import Reason

PORT = 53

_HEADER = struct.Struct("!HHHHHH")
_RESPONSE, _OPCODE, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
_NO_ERROR, _FORMAT_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME, _REFUSED = 0, 1, 2, 3, 5
_A_IN = b"\x00\x01\x00\x01"
_POINTER_TO_QUESTION = b"\xc0\x0c"
_TTL_SECONDS = 3600
# Clients ask for others, such as AAAA and HTTPS, as a matter of course, and do without.
_NEEDED_TYPES = {2: "NS", 15: "MX", 16: "TXT", 33: "SRV", 35: "NAPTR", 257: "CAA"}


def answer(session: Session, query: bytes) -> bytes | None:
    if len(query) < _HEADER.size:
        return None
    query_id, flags, questions, *_ = _HEADER.unpack_from(query)
    if flags & _RESPONSE:
        return None
    address = None
    name, question = _question(query) if questions == 1 and not flags & _OPCODE else ("", b"")
    try:
        code, address = _look_up(session, name) if question else (_FORMAT_ERROR, None)
        if address and (kind := _NEEDED_TYPES.get(int.from_bytes(question[-4:-2]))):
            _note_unanswered(session, name.lower(), kind)
    except AuditError:
        code = _SERVER_FAILURE
    except Exception as error:
        session.record("dns", name, None, fault(error))
        code = _SERVER_FAILURE
    record = b""
    if address and question.endswith(_A_IN):
        record = _POINTER_TO_QUESTION + _A_IN + struct.pack("!IH", _TTL_SECONDS, 4) + address.packed
    flags = _RESPONSE | _RECURSION_AVAILABLE | flags & (_OPCODE | _RECURSION_DESIRED) | code
    return _HEADER.pack(query_id, flags, bool(question), bool(record), 0, 0) + question + record


async def serve_stream(session: Session, stream: ByteStream) -> None:
    buffer = bytearray()
    while data := await stream.receive():
        buffer += data
        while len(buffer) >= (end := 2 + int.from_bytes(buffer[:2])):
            if not (reply := answer(session, bytes(buffer[2:end]))):
                return
            del buffer[:end]
            await stream.send(len(reply).to_bytes(2) + reply)


def _question(query: bytes) -> tuple[str, bytes]:
    labels: list[str] = []
    position = _HEADER.size
    while position < min(len(query), _HEADER.size + 255) and query[position] < 64:
        length = query[position]
        if not length:
            end = position + 1 + len(_A_IN)
            return ".".join(labels), query[_HEADER.size : end] if end <= len(query) else b""
        label = query[position + 1 : position + 1 + length]
        labels.append(label.decode("ascii", "backslashreplace").replace(".", "\\."))
        position += 1 + length
    return "", b""


def _note_unanswered(session: Session, name: str, kind: str) -> None:
    unanswered = session.names.unanswered
    if (name, kind) not in unanswered and len(unanswered) < session.names.capacity:
        unanswered.add((name, kind))
        message = (
            f"A client asked for the {kind} records of {name}, and a sandbox's DNS gives only addresses. "
            "Look them up on the host, and give the client the hosts themselves, each with a rule."
        )
        session.record("dns", name, None, deny(Reason.DNS_TYPE, message))


def _look_up(session: Session, name: str) -> tuple[int, IPv4Address | None]:
    try:
        host, valid = canonical_host(name), True
    except ValueError:
        host, valid = name, False
    names = session.names
    if not (address := names.address_of(host)):
        if names.full:
            if not names.overflowed:
                names.overflowed = True
                message = f"The sandbox has looked up {names.capacity} names. No new one gets an answer."
                session.record("dns", host, None, deny(Reason.LIMIT_REACHED, message))
            return _REFUSED, None
        entry = session.entry("dns", host, None)
        entry.decided(
            session.snapshot.judge.decide_host(host)
            if valid
            else deny(Reason.BAD_REQUEST, "Not a host name.")
        )
        entry.end()
        # A denied name gets an address too, so that its client reads a refusal and not a failed lookup.
        address = names.assign(host)
    return (_NO_ERROR, address) if valid else (_NO_SUCH_NAME, None)
