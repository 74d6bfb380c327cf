"""Why a request was let through or stopped, and the status that each refusal gets."""

from enum import StrEnum


class Reason(StrEnum):
    ALLOWED_BY_RULE = "allowed_by_rule"
    ALLOWED_BY_SECRET = "allowed_by_secret"
    ALLOWED_BY_LINK = "allowed_by_link"
    ALLOWED_BY_TASK = "allowed_by_task"
    ALLOWED_BY_MODE = "allowed_by_mode"
    ALLOWED_BY_ANSWER = "allowed_by_answer"

    NOT_ALLOWED = "not_allowed"
    DENIED_BY_RULE = "denied_by_rule"
    PRIVATE_ADDRESS = "private_address"
    AMBIGUOUS_PATH = "ambiguous_path"
    HOST_MISMATCH = "host_mismatch"
    SECRET_MISDIRECTED = "secret_misdirected"
    FOREIGN_CREDENTIAL = "foreign_credential"
    ISSUES_CREDENTIALS = "issues_credentials"
    PUSH_REFUSED = "push_refused"
    TOOL_REFUSED = "tool_refused"
    MODEL_REFUSED = "model_refused"
    PROVIDER_FETCH = "provider_fetch"
    BUDGET_SPENT = "budget_spent"
    DECLINED = "declined"
    UNANSWERED = "unanswered"
    BAD_REQUEST = "bad_request"
    NOT_HTTP = "not_http"
    DNS_TYPE = "dns_type"
    CLIENT_TLS = "client_tls"
    LIMIT_REACHED = "limit_reached"
    UPSTREAM_TLS = "upstream_tls"
    UPSTREAM_FAILED = "upstream_failed"
    UNSCRUBBABLE = "unscrubbable"
    UNSIGNABLE = "unsignable"
    PROXY_TOKEN = "proxy_token"
    SECRET_UNAVAILABLE = "secret_unavailable"
    AUDIT_FAILED = "audit_failed"
    INTERNAL_ERROR = "internal_error"

    @property
    def status(self) -> int:
        return _STATUSES.get(self, 403)


_STATUSES = {
    Reason.BAD_REQUEST: 400,
    Reason.PROXY_TOKEN: 407,
    Reason.LIMIT_REACHED: 429,
    Reason.UPSTREAM_TLS: 502,
    Reason.UPSTREAM_FAILED: 502,
    Reason.UNSCRUBBABLE: 502,
    Reason.SECRET_UNAVAILABLE: 502,
    Reason.AUDIT_FAILED: 503,
}
