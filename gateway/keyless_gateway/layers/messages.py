"""mitmproxy's message types, made without its check of each field's type, which is a fifth of a request's cost."""

from mitmproxy.http import Headers, Request, RequestData, Response, ResponseData


class _RequestData(RequestData):
    def __post_init__(self) -> None:
        pass


class _ResponseData(ResponseData):
    def __post_init__(self) -> None:
        pass


def new_request(
    host: str,
    port: int,
    method: bytes,
    scheme: bytes,
    authority: bytes,
    path: bytes,
    version: bytes,
    headers: Headers,
) -> Request:
    request = Request.__new__(Request)
    request.data = _RequestData(
        version, headers, None, None, 0, None, host, port, method, scheme, authority, path
    )
    return request


def new_response(version: bytes, status: int, reason: bytes, headers: Headers) -> Response:
    response = Response.__new__(Response)
    response.data = _ResponseData(version, headers, None, None, 0, None, status, reason)
    return response
