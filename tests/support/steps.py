"""Every step that a request passes through, for tests that make each one fail in turn."""

BEFORE_SENDING = [
    "keyless_gateway.tls.parse_client_hello",
    "keyless_certs.authority.Authority.issue",
    "keyless_gateway.layers.http1.Http1Server.read_headers",
    "keyless_gateway.http.requests.check_request",
    "keyless_gateway.http.exchange.read_head",
    "keyless_gateway.admission.verdict._by_rules",
    "keyless_gateway.admission.verdict._check_endpoint",
    "keyless_gateway.audit.entry.Entry.begin",
    "keyless_gateway.secrets.vault.Vault.is_due",
    "keyless_gateway.dialler.dial",
    "keyless_policies.decide.Judge.vet",
    "keyless_gateway.dialler.upstream_context",
    "keyless_gateway.secrets.vault.Vault.swap",
    "keyless_gateway.http.requests.for_upstream",
]
AFTER_SENDING = [
    "keyless_gateway.layers.http1.Http1Client.read_headers",
    "keyless_gateway.scrub.response.ResponseScrubber.scrub_fields",
    "keyless_gateway.scrub.response.ResponseScrubber.feed",
    "keyless_gateway.scrub.response.StreamScrubber",
]
