"""The response that a refused client reads."""

import json

from mitmproxy.http import Response

from keyless_policies.decide import Decision


def refusal_response(decision: Decision, *, close: bool) -> Response:
    # Agents print error.message, as their APIs' own errors have it.
    error = {"type": "keyless_refusal", "reason": decision.reason, "message": f"keyless: {decision.message}"}
    headers = {"content-type": "application/json", "x-keyless-reason": decision.reason.value}
    if close:
        headers["connection"] = "close"
    body = json.dumps({"error": error}).encode() + b"\n"
    return Response.make(decision.status or decision.reason.status, body, headers)
