import gzip
import json
from urllib.parse import parse_qs

import pytest

from keyless_gateway import limits
from tests.support.bench import gateway
from tests.support.pki import HOST, KEY

AUTH = "auth.example.test"
ACCESS, REFRESH = "issued-access-token-0123456789", "issued/refresh+token=0123456789"
CAPTURE = {"fields": ["access_token", "refresh_token"], "to": [HOST, AUTH]}
POLICY = {
    "secrets": {"TOKEN": {"to": AUTH, "in": ["header", "body"], "capture": CAPTURE}},
    "allow": "open.example.test",
}


async def exchange(bench, reply, headers=None, status="200 OK", form=None):
    async def handler(peer):
        bench.requests.append(await peer.next_request())
        await peer.respond(reply, headers, status)

    bench.handler = handler
    kind = {"Content-Type": "application/x-www-form-urlencoded"}
    response = await bench.get(
        "/token", kind, host=AUTH, method="POST", body=(form or f"secret={bench.placeholder}").encode()
    )
    assert not any(token in repr(response) for token in (KEY, ACCESS, REFRESH))
    return response


async def test_tokens_are_exchanged_used_and_refreshed_as_placeholders():
    async with gateway(POLICY) as bench:
        issued = json.dumps(
            {"data": {"access_token": ACCESS}, "refresh_token": REFRESH, "note": ACCESS, "expires_in": 60}
        )
        response = await exchange(
            bench, gzip.compress(issued.encode()), {"Content-Encoding": "gzip", "Set-Cookie": ACCESS}
        )
        tokens = json.loads(response.body)
        access = tokens["data"]["access_token"]
        assert (tokens["note"], response.headers["set-cookie"], tokens["expires_in"]) == (access, access, 60)
        bench.handler, bearer = bench.answer_all, {"Authorization": f"Bearer {access}"}
        await bench.get(headers=bearer, method="POST", body=access.encode())
        assert (bench.requests[-1].headers["authorization"], bench.requests[-1].body) == (
            f"Bearer {ACCESS}",
            access.encode(),
        )
        assert (await bench.get(headers=bearer, host="open.example.test")).reason == "secret_misdirected"
        renewed = await exchange(
            bench, f"access_token={ACCESS}2&scope=a".encode(), form=f"t={tokens['refresh_token']}"
        )
        assert parse_qs(bench.requests[-1].body.decode()) == {"t": [REFRESH]}
        assert parse_qs(renewed.body.decode())["access_token"] != [access]
        assert ACCESS not in bench.session.log.path.read_text()


@pytest.mark.parametrize(
    ("reply", "headers", "status"),
    [
        (f"<token>{ACCESS}</token>", {}, "200 OK"),
        (f'{{"access_token": "{ACCESS}"', {}, "200 OK"),
        (f'"{ACCESS}"', {}, "200 OK"),
        (f'{{"access_token": ["{ACCESS}"]}}', {}, "200 OK"),
        (f'{{"access_token": "{ACCESS}\\r\\nX: 1"}}', {}, "200 OK"),
        (f'{{"a": "{ACCESS}"}}', {}, "206 Partial Content"),
        (f'{{"access_token": "{ACCESS}"}}', {"Content-Encoding": "rot13"}, "200 OK"),
        (f'{{"access_token": "{ACCESS}"}}' + " " * limits.TOKEN_RESPONSE_BYTES, {}, "200 OK"),
        ("[" * 100_000, {}, "200 OK"),
        (json.dumps([{"access_token": f"{ACCESS}{number}"} for number in range(17)]), {}, "200 OK"),
    ],
    ids=range(10),
)
async def test_a_response_that_cannot_be_read_is_a_502(reply, headers, status):
    async with gateway(POLICY) as bench:
        assert (await exchange(bench, reply.encode(), headers, status)).status == 502


@pytest.mark.parametrize(
    ("reply", "headers", "status"),
    [
        (f'{{"access_token": "{ACCESS}", "access_token": null}}', {}, "200 OK"),
        (f'{{"Access_\\u0054oken": "{ACCESS}"}}', {}, "200 OK"),
        (f"Moved to {ACCESS}", {"Location": f"https://a.test/#access_token={ACCESS}&state=1"}, "302 Found"),
    ],
)
async def test_odd_ways_of_issuing_a_token_are_captured_too(reply, headers, status):
    async with gateway(POLICY) as bench:
        assert (await exchange(bench, reply.encode(), headers, status)).status == int(status[:3])


async def test_only_the_newest_tokens_are_kept():
    async with gateway(POLICY) as bench:
        vault = bench.session.vault
        made = [
            vault.capture("TOKEN.tokens", b"made-up-token-%05d" % number)
            for number in range(limits.ISSUED_TOKENS + 1)
        ]
        assert [bool(vault.placeholders_in(made[at])) for at in (0, 1, -1)] == [False, True, True]
