"""A log as events of the Open Cybersecurity Schema Framework, one line of JSON each."""

import json
import re
from collections.abc import Iterable
from functools import partial
from typing import Any, BinaryIO

from keyless_gateway.audit.records import Record, Row
from keyless_gateway.exports.source import Source, seconds_of

VERSION = "1.6.0"

_PROCESS, _FINDING, _NETWORK, _HTTP, _DNS = 1007, 2004, 4001, 4002, 4003
_METHODS = (
    "CONNECT",
    "DELETE",
    "GET",
    "HEAD",
    "OPTIONS",
    "POST",
    "PUT",
    "TRACE",
    "PATCH",
)  # by activity, from 1
_INFORMATIONAL, _LOW, _MEDIUM, _HIGH = 1, 2, 3, 4
_OTHER = 99
_HOSTNAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_MAPPED = (
    "time",
    "sandbox",
    "host",
    "port",
    "verdict",
    "status",
    "sent",
    "received",
    "ms",
    "message",
    "capture",
)

type _Event = dict[str, Any]


def write_ocsf(sources: Iterable[Source], file: BinaryIO) -> None:
    def write(source: Source, event: _Event | None) -> None:
        if event:
            product = {
                "name": "keyless",
                "vendor_name": "keyless",
                "version": str(source.reader.header.get("keyless")),
            }
            event["metadata"] = {
                "version": VERSION,
                "product": product,
                "profiles": ["security_control"],
                "correlation_uid": source.run,
            }
            event["unmapped"] = {**event.get("unmapped", {}), "log_state": source.verdict.state}
            file.write(json.dumps(_without_nulls(event)).encode() + b"\n")

    def write_command(source: Source, event: Record) -> None:
        write(source, _of_command(event, source) if source.wanted.takes_event(event) else None)

    for source in sources:
        source.reader.on_event = partial(write_command, source)
        for row in source.rows():
            write(source, _of_row(row))
        write(source, _of_verdict(source))


def _event(kind: int, activity: int, time: object, severity: int = _INFORMATIONAL, **fields: Any) -> _Event:
    ids = {
        "category_uid": kind // 1000,
        "class_uid": kind,
        "activity_id": activity,
        "type_uid": kind * 100 + activity,
    }
    return {**ids, "time": round(seconds_of(time) * 1000), "severity_id": severity, **fields}


def _of_row(row: Row) -> _Event:
    is_refused, host = row["verdict"] == "deny", row["host"]
    hostname = host if len(host) < 254 and _HOSTNAME.fullmatch(host) else None
    is_alarming = row["reason"] in ("secret_misdirected", "foreign_credential") or row["scrubbed"]
    unmapped = {name: value for name, value in row.items() if name not in _MAPPED}
    unmapped["claimed_program"] = unmapped.pop("program", None)
    event = partial(
        _event,
        time=row["time"],
        severity=_MEDIUM if is_alarming else _LOW if is_refused and not row.get("quiet") else _INFORMATIONAL,
        action_id=1 + is_refused,
        disposition_id=1 + is_refused,
        policy=(row["rule"] and {"name": row["rule"]}) or None,
        message=row.get("message"),
        duration=row["ms"] and round(row["ms"]),
        src_endpoint={"name": row["sandbox"] or ""},
        dst_endpoint={"name": host, "hostname": hostname, "port": row["port"]},
        traffic={"bytes_out": row["sent"], "bytes_in": row["received"]},
        unmapped=unmapped,
    )
    if row["kind"] == "dns":
        return event(_DNS, 1, query=hostname and {"hostname": hostname})
    if not row["method"]:
        return event(_NETWORK, 5 if is_refused else 6)
    path, _, query = (row["path"] or "/").partition("?")
    url = {
        "scheme": "https" if row.get("tls") else "http",
        "hostname": hostname,
        "path": path,
        "query_string": query or None,
    }
    method = row["method"] if row["method"] in _METHODS else None
    return event(
        _HTTP,
        _METHODS.index(method) + 1 if method else _OTHER,
        http_request={"http_method": method, "url": url},
        http_response=row["status"] and {"code": row["status"]},
    )


def _of_command(event: Record, source: Source) -> _Event | None:
    if event.get("event") != "exec":
        return None
    return _event(
        _PROCESS,
        1,
        event.get("time"),
        actor={"app_name": "keyless"},
        device={"type_id": 0, "name": str(source.reader.header.get("name") or source.run)},
        process={"uid": f"{source.run}/{source.reader.chain.count}", "cmd_line": str(event.get("command"))},
        unmapped={name: event.get(name) for name in ("user", "cwd", "service", "unverified")},
    )


def _of_verdict(source: Source) -> _Event | None:
    if (verdict := source.reader.verdict).state == "sealed":
        return None
    severity = {"tampered": _HIGH, "open": _INFORMATIONAL}.get(verdict.state, _MEDIUM)
    about = {"uid": f"{source.run}/{verdict.state}", "title": f"The audit log is {verdict.state}"}
    return _event(
        _FINDING, 1, source.reader.header.get("time"), severity, finding_info=about, message=verdict.message
    )


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return value
