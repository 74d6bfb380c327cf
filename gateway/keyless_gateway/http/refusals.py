"""The response that a refused client reads."""

import json

from mitmproxy.http import Response
from mitmproxy.net.http.http1 import assemble_response

from keyless_policies.decide import Decision
from keyless_policies.reasons import Reason


def refusal_bytes(decision: Decision) -> bytes:
    """For HTTP/1, as the last thing on a connection."""
    return bytes(assemble_response(refusal_response(decision, close=True)))  # type: ignore[no-untyped-call]


def refusal_response(decision: Decision, *, close: bool) -> Response:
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
    body = json.dumps({"error": error}).encode() + b"\n"
    return Response.make(decision.status or decision.reason.status, body, headers)
