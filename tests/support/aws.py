"""Made-up AWS credentials, and botocore's own signer."""

from urllib.parse import parse_qsl, urlsplit

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

REAL = {
    "AWS_ACCESS_KEY_ID": "ASIAMADEUPMADEUP0001",
    "AWS_SECRET_ACCESS_KEY": "made/up+secret/access+key/for+the/tests0",
    "AWS_SESSION_TOKEN": "made/up+session/token+for/the+tests/0123456789==",
}


def signed(variables, method, url, headers=None, body=b"", service="s3"):
    request = AWSRequest(method, url, headers, body)
    credentials = Credentials(*(variables.get(name) for name in REAL))
    (S3SigV4Auth if service == "s3" else SigV4Auth)(credentials, service, "us-east-1").add_auth(request)
    return dict(request.headers)


def verifies(method, url, headers, body):
    """As AWS would check it, with the real credentials."""
    fields = dict(part.strip().split("=") for part in headers["authorization"].split(" ", 1)[1].split(","))
    key_id, _, region, service, _ = fields["Credential"].split("/")
    names, parts = fields["SignedHeaders"].split(";"), urlsplit(url)
    params = parse_qsl(parts.query, keep_blank_values=True)
    request = AWSRequest(
        method, url.partition("?")[0], {name: headers[name] for name in names if name != "host"}, body, params
    )
    request.context["timestamp"] = headers["x-amz-date"]
    signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(*REAL.values()), service, region)
    expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    token_is_signed = (
        "x-amz-security-token" in names and headers["x-amz-security-token"] == REAL["AWS_SESSION_TOKEN"]
    )
    return (key_id, fields["Signature"], token_is_signed) == (REAL["AWS_ACCESS_KEY_ID"], expected, True)
