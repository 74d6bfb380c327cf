"""A log's HTTP rows as mitmproxy's flows, which its own code writes as they are or as HAR."""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from mitmproxy import connection, http, websocket
from mitmproxy.addons.savehar import SaveHar
from mitmproxy.flow import Error
from mitmproxy.io import FlowWriter
from mitmproxy.net.http.headers import infer_content_encoding

from keyless_gateway.audit.records import Row
from keyless_gateway.exports.source import Source, seconds_of


def write_flows(sources: Iterable[Source], file: BinaryIO) -> None:
    writer = FlowWriter(file)  # type: ignore[no-untyped-call]
    for source in sources:
        for flow in _flows(source):
            writer.add(flow)


def write_har(sources: Iterable[Source], file: BinaryIO) -> None:
    """One entry at a time, so that memory stays bounded."""
    saver, verdicts, separator = SaveHar(), list[str](), b""
    frame = {key: value for key, value in saver.make_har([])["log"].items() if key != "entries"}
    file.write(b'{"log": %b, "entries": [' % json.dumps(frame)[:-1].encode())
    for source in sources:
        for flow in _flows(source):
            for message in filter(None, (flow.request, flow.response)):
                try:
                    "".encode(infer_content_encoding(message.headers.get("content-type", "")))
                except (
                    LookupError,
                    ValueError,
                ):  # as for `charset=hex`, on which a HAR's writer and readers fail
                    message.headers["x-keyless-content-type"] = message.headers.pop("content-type")
            entry = saver.flow_entry(flow, set())
            entry["comment"] = flow.comment
            entry["request"]["bodySize"], entry["response"]["bodySize"] = flow.metadata["sizes"]
            file.write(b"%b\n%b" % (separator, json.dumps(entry).encode()))
            separator = b","
        verdicts.append(f"{source.run}: {source.reader.verdict}")
    file.write(b'], "comment": %b}}\n' % json.dumps("\n".join(verdicts)).encode())


def _flows(source: Source) -> Iterator[http.HTTPFlow]:
    for row in source.rows():
        if row["kind"] in ("http", "websocket") and row["method"]:
            changed = source.changed
            flow = _flow(row, captured := source.capture_of(row))
            notes = [
                *[str(source.verdict)] * (source.verdict.state != "sealed"),
                *["its capture was TAMPERED with, and is left out"] * (source.changed > changed),
                f"{row['verdict']}: {row['reason']}",
                f"run: {source.run}",
                *(
                    f"{name}: {row[name]}"
                    for name in (
                        "rule",
                        "secrets",
                        "carried",
                        "scrubbed",
                        "answered_by",
                        "sent",
                        "received",
                        "unverified",
                    )
                    if row.get(name)
                ),
                *[f"program, as the sandbox claims: {row.get('program')}"] * bool(row.get("program")),
                *(
                    f"the {part} is cut"
                    for part in ("request", "response")
                    if captured and captured[part] and not captured[part]["whole"]
                ),
            ]
            flow.comment = _plain("; ".join(notes))
            flow.marked = ":warning:" * (source.verdict.state == "tampered" or source.changed > changed)
            yield flow


def _flow(row: Row, captured: dict[str, Any] | None) -> http.HTTPFlow:
    """With no capture, it has no headers and no bodies."""
    host, port, start = _plain(row["host"]), row["port"] or 0, seconds_of(row["time"])
    end, is_tls = start + (row["ms"] or 0) / 1000, bool(row.get("tls"))
    client = connection.Client(peername=("127.0.0.1", 0), sockname=("127.0.0.1", 0), timestamp_start=start)
    flow = http.HTTPFlow(client, connection.Server(address=(host, port), tls=is_tls))
    sent, got = (captured["request"], captured["response"]) if captured else (None, None)
    method, target = (
        (sent["method"].encode("latin-1"), sent["target"].encode("latin-1"))
        if sent
        else (_plain(row["method"]).encode(), _plain(row["path"] or "/").encode())
    )
    scheme = b"https" if is_tls else b"http"
    flow.request = http.Request(
        host, port, method, scheme, b"", target, b"HTTP/1.1", (), b"", None, start, start
    )
    _fill(flow.request, sent)
    if row["status"]:
        reason = http.status_codes.RESPONSES.get(row["status"], "").encode()
        flow.response = http.Response(b"HTTP/1.1", row["status"], reason, (), b"", None, start, end)
        _fill(flow.response, got)
    if row.get("error") or not flow.response:
        flow.error = Error(_plain(row.get("error") or "It did not finish."), end)
    if captured and captured["messages"] is not None:
        flow.websocket = websocket.WebSocketData(timestamp_end=end)
        flow.websocket.messages = [
            websocket.WebSocketMessage(
                each["opcode"], each["sent"], base64.b64decode(each["body"]), each["time"]
            )
            for each in captured["messages"]
        ]
    flow.timestamp_created = start
    flow.metadata["sizes"] = [-1 if row[name] is None else row[name] for name in ("sent", "received")]
    return flow


def _fill(message: http.Message, captured: dict[str, Any] | None) -> None:
    if captured:
        fields = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in captured["headers"]]
        message.http_version, message.headers = captured["version"], http.Headers(fields)
        if body := base64.b64decode(captured["body"]):
            message.content = body  # which compresses it as its headers say
            message.headers = http.Headers(fields)


def _plain(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
