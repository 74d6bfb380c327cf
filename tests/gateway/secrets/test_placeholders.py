import base64
import json
import re
import uuid

import pytest
from hypothesis import given, strategies as st

from keyless_gateway.secrets.placeholders import placeholder_like, well_known_prefix
from tests.support.bench import gateway


def part(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=")


def jwt(claim, signature_bytes):
    header, payload = {"alg": "RS256", "typ": "JWT", "kid": "private-id"}, {"secret": claim}
    return b".".join(
        map(part, (json.dumps(header).encode(), json.dumps(payload).encode(), b"\xf1" * signature_bytes))
    )


def like(key):
    return placeholder_like(key, well_known_prefix(key))


@given(st.text("xyz", max_size=40), st.integers(32, 70))
def test_a_jwts_placeholder_parses_and_has_none_of_its_claims(claim, signature_bytes):
    placeholder = like(key := jwt(claim, signature_bytes))
    header, payload, signature = (base64.urlsafe_b64decode(each + b"==") for each in placeholder.split(b"."))
    assert (json.loads(header), len(placeholder)) == ({"alg": "RS256", "typ": "JWT"}, len(key))
    assert (json.loads(payload).keys() <= {"exp", "sub"}, b"\xf1" * 8 in signature) == (True, False)


@pytest.mark.parametrize(
    ("key", "parses"),
    {
        "0123456789abcdef" * 2: bytes.fromhex,
        "sk-" + "0123456789abcdef" * 2: lambda text: bytes.fromhex(text[3:]),
        "123e4567-e89b-42d3-a456-426614174000": uuid.UUID,
        base64.b64encode(b"made up" * 7).decode(): lambda text: (
            len(base64.b64decode(text, validate=True)) == 49
        ),
        "110201543:" + "made-up_" * 4: re.compile(r"\d{9}:\w{32}").fullmatch,
        "AKIAMADEUPMADEUP2345": re.compile(r"AKIA[A-Z2-7]{16}").fullmatch,
    }.items(),
)
def test_a_placeholder_has_its_keys_format_and_nothing_more_of_it(key, parses):
    samples = [like(key.encode()).decode() for _ in range(50)]
    assert all(parses(each) and len(each) == len(key) for each in samples)
    always = "".join(
        character for index, character in enumerate(key) if {each[index] for each in samples} == {character}
    )
    assert always in ("", "sk-", "--4--", "==", ":", "AKIA")


async def test_a_jwt_is_swapped_and_scrubbed():
    key = jwt("x" * 30, 32).decode()
    async with gateway(key=key) as bench:
        bench.replies_with(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(key), key.encode()))
        assert (await bench.get(headers=bench.bearer)).body.decode() == bench.placeholder != key
        assert bench.requests[0].headers["authorization"] == f"Bearer {key}"
