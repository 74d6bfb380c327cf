import gzip
import hmac
import json
from contextlib import suppress
from functools import reduce
from pathlib import Path
from urllib.parse import urlsplit

import botocore.session
import pytest
from hypothesis import given, strategies as st

from keyless_gateway import Refusal, SecretError, inspectors, open_session
from keyless_gateway.secrets.sigv4 import Chunks, Signer
from keyless_gateway.secrets.vault import _signer
from keyless_policies.load import load_policy
from tests.support import pki
from tests.support.aws import REAL, signed, verifies
from tests.support.bench import gateway
from tests.support.pki import HOST

POLICY = {"secrets": {"AWS": {"type": "aws-sigv4", "to": HOST}}, "allow": "open.example.test"}
ALL_OF_AWS = {"secrets": {"AWS": {"type": "aws-sigv4", "to": "*.amazonaws.com"}}}
BOTOCORE = botocore.session.get_session()


def placeholders(bench):
    return bench.handle.variables


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize(
    ("service", "target"), [("s3", "/b/a%20b//%C3%A9?uploads=&a=%2F"), ("lambda", "/f/arn%3Aa/go?b=2&a=1")]
)
async def test_a_request_is_signed_again(service, target, http2):
    async with gateway(POLICY, environ=REAL) as bench:
        headers = signed(
            placeholders(bench),
            "PUT",
            url := f"https://{HOST}{target}",
            {"X-Amz-Meta-A": "b  c"},
            b"data",
            service,
        )
        client = await (bench.http2 if http2 else bench.http1)()
        await client.request("PUT", target, {name.lower(): value for name, value in headers.items()}, b"data")
        (request,) = bench.requests
        assert (verifies("PUT", url, request.headers, request.body), request.body) == (True, b"data")
        assert (await bench.row())["secrets"] == ["AWS"]


@pytest.mark.parametrize(
    ("change", "reason", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "another-sandboxes"}, "foreign_credential", "this sandbox's"),
        ({"AWS_ACCESS_KEY_ID": "AKIASOMEONEELSES"}, "foreign_credential", "did not issue"),
        ({"X-Amz-Date": "19990101T000000Z"}, "unsignable", "X-Amz-Date"),
        ({"X-Amz-Content-SHA256": "STREAMING-AWS4-HMAC-SHA256-EVENTS"}, "unsignable", "SHA256-EVENTS"),
        ({"Authorization": "AWS4-ECDSA-P256-SHA256 Credential={}/x"}, "unsignable", "SigV4A"),
        ({"Authorization": "AWS {}:abc"}, "unsignable", "Version 2"),
    ],
)
async def test_what_is_not_ours_or_cannot_be_signed_is_refused_by_name(change, reason, words):
    async with gateway(POLICY, environ=REAL) as bench:
        own = placeholders(bench)
        headers = signed(own | change, "GET", f"https://{HOST}/")
        headers |= {
            name: value.format(own["AWS_ACCESS_KEY_ID"]) for name, value in change.items() if name not in REAL
        }
        response = await bench.get(headers=headers)
        assert (response.reason, words in response.error, bench.dials) == (reason, True, [])


async def test_presigned_and_misdirected_requests_are_refused_and_an_echo_is_scrubbed():
    async with gateway(POLICY, environ=REAL) as bench:
        own = placeholders(bench)
        assert "presigned" in (await bench.get(f"/?X-Amz-Credential={own['AWS_ACCESS_KEY_ID']}")).error
        assert (await bench.get("/?X-Amz-Credential=AKIAOTHER", method="PUT")).reason == "foreign_credential"
        headers = signed(own, "GET", "https://open.example.test/")
        assert (await bench.get(headers=headers, host="open.example.test")).reason == "secret_misdirected"
        bench.replies_with(
            b"HTTP/1.1 403 No\r\nContent-Type: text/xml\r\n\r\n" + " ".join(REAL.values()).encode(),
            then_close=True,
        )
        assert (await bench.get()).body.decode().split() == list(own.values())


async def test_credentials_come_from_a_command_or_are_missed_by_name():
    printed = json.dumps(
        {"Version": 1, "AccessKeyId": "AKIAMADEUPMADEUP0002", "SecretAccessKey": "made-up-secret-key"}
    )
    policy = load_policy(
        {"secrets": {"AWS": {"type": "aws-sigv4", "to": HOST, "from": {"command": ["/bin/echo", printed]}}}}
    )
    session = await open_session(policy, {}, host_variables={})
    assert {name: len(text) for name, text in session.variables.items()} == {
        "AWS_ACCESS_KEY_ID": 20,
        "AWS_SECRET_ACCESS_KEY": 18,
    }
    with pytest.raises(SecretError, match="no AWS_SECRET_ACCESS_KEY"):
        await open_session(
            load_policy(POLICY), {"AWS_ACCESS_KEY_ID": "AKIAMADEUPMADEUP0002"}, host_variables={}
        )


# The two worked examples of a chunked upload in Amazon's S3 API reference: the seed, then each signature.
SCOPE = b"20130524/us-east-1/s3/aws4_request"
PLAIN = (
    b"4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9",
    b"ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648",
    b"0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497",
    b"b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9",
)
WITH_TRAILER = (
    b"106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e",
    b"b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2",
    b"1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
    b"2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992",
    b"d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435",
)


def example_chunks(seed):
    secret = b"AWS4wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"
    key = reduce(lambda key, part: hmac.digest(key, part, "sha256"), SCOPE.split(b"/"), secret)
    return Chunks(
        Signer(b"", b"", lambda text: hmac.digest(key, text, "sha256").hex().encode()),
        b"20130524T000000Z\n" + SCOPE,
        seed,
    )


def payload(signatures):
    body = (
        b"10000;chunk-signature=%%b\r\n%b\r\n400;chunk-signature=%%b\r\n%b\r\n0;chunk-signature=%%b\r\n"
        % (b"a" * 65536, b"a" * 1024)
    )
    trailer = b"x-amz-checksum-crc32c:sOO8/Q==\r\nx-amz-trailer-signature:%b\r\n" * (len(signatures) > 3)
    return (body + trailer + b"\r\n") % tuple(signatures)


@pytest.mark.parametrize("example", [PLAIN, WITH_TRAILER], ids=["plain", "trailer"])
@given(step=st.integers(30, 70_000))
def test_chunks_get_the_signatures_that_amazon_documents(example, step):
    chunks, sent = example_chunks(example[0]), payload([b"0" * 64] * len(example[1:]))
    pieces = [
        piece for start in range(0, len(sent), step) for piece in chunks.feed(sent[start : start + step])
    ]
    assert b"".join(pieces) + chunks.finish() == payload(example[1:])


@pytest.mark.parametrize(
    "sent", [b"x" * 200, b"ffffff0;chunk-signature=" + b"0" * 64 + b"\r\n"], ids=range(2)
)
def test_a_malformed_stream_is_refused_before_it_piles_up(sent):
    with pytest.raises(Refusal, match="cannot sign"):
        list(example_chunks(b"").feed(sent))


def test_a_stream_that_ends_early_is_refused():
    list((chunks := example_chunks(b"")).feed(payload(PLAIN[1:])[:-200]))
    with pytest.raises(Refusal, match="cannot sign"):
        chunks.finish()


async def test_a_streamed_upload_is_signed_from_the_new_seed(monkeypatch):
    monkeypatch.setattr("botocore.auth.S3SigV4Auth.payload", lambda *_: "STREAMING-AWS4-HMAC-SHA256-PAYLOAD")
    async with gateway(POLICY, environ=REAL) as bench:
        await bench.get(
            method="PUT",
            headers=signed(placeholders(bench), "PUT", f"https://{HOST}/"),
            body=payload([b"0" * 64] * 3),
        )
        (request,) = bench.requests
        date, scope = (
            request.headers["x-amz-date"],
            request.headers["authorization"].split("/", 1)[1].split(",")[0],
        )
        signer = _signer(scope.encode(), *(each.encode() for each in REAL.values()))
        expected = Chunks(
            signer, f"{date}\n{scope}".encode(), request.headers["authorization"][-64:].encode()
        )
        assert verifies("PUT", f"https://{HOST}/", request.headers, b"")
        assert request.body == b"".join(expected.feed(payload([b"0" * 64] * 3))) + expected.finish()


@pytest.mark.parametrize("target", ["/a/../b", "/a/b/..", "/a/./b/../", "/../a//b", "/a/%2E%2E/b"])
@pytest.mark.parametrize("service", ["s3", "execute-api"])
async def test_a_path_with_dots_is_signed_as_its_client_signed_it(service, target):
    async with gateway(POLICY, environ=REAL) as bench:
        await bench.get(
            target, signed(placeholders(bench), "GET", url := f"https://{HOST}{target}", service=service)
        )
        assert verifies("GET", url, bench.requests[0].headers, b"")


async def sent_by_botocore(bench, service, operation, **parameters):
    """The gateway's response to the request that a real client makes for this call."""

    def intercept(request, **_):
        made.append(request)
        raise StopIteration

    made, (key_id, secret, token) = [], placeholders(bench).values()
    client = BOTOCORE.create_client(
        service, "us-east-1", aws_access_key_id=key_id, aws_secret_access_key=secret, aws_session_token=token
    )
    client.meta.events.register("before-send", intercept)
    with suppress(StopIteration):
        getattr(client, operation)(**parameters)
    url, body = urlsplit(made[0].url), made[0].body or b""
    headers = {
        name: text.decode() if isinstance(text, bytes) else text for name, text in made[0].headers.items()
    }
    bench.upstream_tls = pki.server_context(names=(url.netloc,))
    target, body = (
        url._replace(scheme="", netloc="").geturl(),
        body.encode() if isinstance(body, str) else body,
    )
    return await bench.get(target, headers, host=url.netloc, method=made[0].method, body=body)


@pytest.mark.parametrize(
    ("service", "operation", "parameters", "issues"),
    [
        ("sts", "get_caller_identity", {}, False),
        ("sts", "get_session_token", {}, True),
        (
            "sts",
            "assume_role",
            {"RoleArn": "arn:aws:iam::123456789012:role/a", "RoleSessionName": "ab"},
            True,
        ),
        ("iam", "list_users", {}, False),
        ("iam", "create_access_key", {}, True),
        ("ecr", "describe_repositories", {}, False),
        ("ecr", "get_authorization_token", {}, True),
        ("codeartifact", "list_domains", {}, False),
        ("codeartifact", "get_authorization_token", {"domain": "acme"}, True),
        ("s3", "list_objects_v2", {"Bucket": "sts", "Prefix": "Action=AssumeRole"}, False),
        ("s3", "create_session", {"Bucket": "acme--use1-az4--x-s3"}, True),
    ],
)
async def test_calls_that_issue_credentials_are_not_signed(service, operation, parameters, issues):
    async with gateway(ALL_OF_AWS, environ=REAL) as bench:
        response = await sent_by_botocore(bench, service, operation, **parameters)
        assert (response.reason, bool(bench.dials)) == (
            ("issues_credentials", False) if issues else (None, True)
        )


@pytest.mark.parametrize(
    ("method", "target", "headers", "body", "service"),
    [
        ("GET", "/?Action=AssumeRole", {}, b"", "sts"),
        ("POST", "/?Action=GetCallerIdentity", {}, b"Action=Assume%52ole", "sts"),
        ("POST", "/", {}, b"Action=GetCallerIdentity&Action=AssumeRole", "sts"),
        ("POST", "/", {}, b"Version=1;action=assumerole", "sts"),
        ("POST", "/", {"X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"}, b"Action=AssumeRole", "sts"),
        ("POST", "/", {"Content-Encoding": "gzip"}, gzip.compress(b"Action=AssumeRole"), "sts"),
        ("POST", "/", {"X-Amz-Target": "AWSSecurityTokenServiceV20110615.AssumeRole"}, b"{}", "sts"),
        ("POST", "/service/Sts/operation/AssumeRole", {}, b"", "sts"),
        ("POST", "/", {}, b"Action=AssumeRole", "an-alias"),
        ("POST", "/v1/x/../authorization%2Dtoken/", {}, b"", "codeartifact"),
    ],
    ids=range(10),
)
async def test_no_way_of_naming_such_a_call_gets_it_signed(method, target, headers, body, service):
    async with gateway(ALL_OF_AWS, environ=REAL) as bench:
        host = "sts-fips.us-east-1.amazonaws.com"
        headers = signed(placeholders(bench), method, f"https://{host}{target}", headers, body, service)
        response = await bench.get(target, headers, host=host, method=method, body=body)
        assert (response.reason, "No added rule" in response.error) == ("issues_credentials", True)


async def test_a_secret_that_stops_signing_gives_none_of_its_old_values_away():
    async with gateway(POLICY, environ=REAL) as bench:
        old = placeholders(bench)["AWS_SECRET_ACCESS_KEY"]
        await bench.change(
            {"secrets": {"AWS": {"to": HOST, "exclusive": False}}}, AWS="another-made-up-value"
        )
        await bench.get(headers={"Authorization": f"{old} {placeholders(bench)['AWS']}"})
        assert bench.requests[0].headers["authorization"] == f"{old} another-made-up-value"


async def test_every_listed_call_is_refused():
    listed = Path(inspectors.__file__).with_name("aws_issuers.json").read_text()
    async with gateway(POLICY, environ=REAL) as bench:
        for service, operations in json.loads(listed).items():
            target = {"X-Amz-Target": f"Service.{min(operations)}"}
            headers = signed(placeholders(bench), "POST", f"https://{HOST}/", target, b"", service)
            assert (service, (await bench.get("/", headers, method="POST")).reason) == (
                service,
                "issues_credentials",
            )


@pytest.mark.parametrize("body", [b"a=1&" * 10_001, b"Action=a&" * 101], ids=["fields", "actions"])
async def test_a_form_that_would_take_long_to_read_is_refused(body):
    async with gateway(POLICY, environ=REAL) as bench:
        headers = signed(placeholders(bench), "POST", f"https://{HOST}/", {}, body, "sts")
        assert (await bench.get("/", headers, method="POST", body=body)).reason == "bad_request"
