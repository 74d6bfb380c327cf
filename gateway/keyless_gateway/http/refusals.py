"""The response that a refused client reads."""

import json

from mitmproxy.http import Response
from mitmproxy.net.http.http1 import assemble_response

from keyless_policies.decide import Decision
from keyless_policies.reasons import Reason

_RPC_ERROR = -32003


def refusal_bytes(decision: Decision) -> bytes:
    """For HTTP/1, as the last thing on a connection."""
    return bytes(assemble_response(refusal_response(decision, close=True)))  # type: ignore[no-untyped-call]


def refusal_response(decision: Decision, *, close: bool, rpc_id: str | int | None = None) -> Response:
    # Agents print error.message, as their APIs' own errors have it.
    error = {"type": "keyless_refusal", "reason": decision.reason, "message": f"keyless: {decision.message}"}
    headers = {"content-type": "application/json", "x-keyless-reason": decision.reason.value}
    if decision.retry_after:
        headers["retry-after"] = str(decision.retry_after)
    if not decision.may_pass:
        headers["x-should-retry"] = "false"  # model providers' SDKs obey it, whatever the status
    if decision.reason is Reason.PROXY_TOKEN:
        headers["proxy-authenticate"] = 'Basic realm="keyless"'
    if close:
        headers["connection"] = "close"
    # An MCP client takes this for the answer to its request, and keeps its session.
    as_rpc = (
        {} if rpc_id is None else {"jsonrpc": "2.0", "id": rpc_id, "error": {**error, "code": _RPC_ERROR}}
    )
    body = json.dumps(as_rpc or {"error": error}).encode() + b"\n"
    return Response.make(decision.status or decision.reason.status, body, headers)


def as_git_report(refusal: Response, report: bytes) -> Response:
    headers = {**dict(refusal.headers), "content-type": "application/x-git-receive-pack-result"}
    return Response.make(200, report, headers)
