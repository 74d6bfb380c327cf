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


async def issued(bench, number, form=None):
    reply = json.dumps({"access_token": f"{ACCESS}-{number:04}"}).encode()
    return json.loads((await exchange(bench, reply, form=form)).body)["access_token"]


async def test_use_keeps_a_token_and_one_that_is_dropped_stays_scrubbed():
    async with gateway(POLICY) as bench:
        refresh = json.loads((await exchange(bench, json.dumps({"refresh_token": REFRESH}).encode())).body)
        form = f"t={refresh['refresh_token']}"
        first, *_, last = [await issued(bench, number, form) for number in range(2 * limits.ISSUED_TOKENS)]
        assert parse_qs(bench.requests[-1].body.decode()) == {"t": [REFRESH]}
        assert (await bench.get(headers={"Authorization": first})).reason == "foreign_credential"
        echo = f"{ACCESS}-0000 {ACCESS}-{2 * limits.ISSUED_TOKENS - 1:04}".encode()
        bench.replies_with(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(echo), echo))
        assert (await bench.get(headers={"Authorization": last})).body.decode() == f"{first} {last}"
        assert await issued(bench, 0) == first


async def test_past_the_tokens_that_can_be_remembered_none_is_let_through(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_VALUES", 1)
    async with gateway(POLICY) as bench:
        await issued(bench, 0)
        response = await exchange(bench, json.dumps({"access_token": ACCESS}).encode())
        assert (response.status, response.reason) == (403, "limit_reached")


@pytest.mark.parametrize("change", [{"from": {"env": "OTHER"}}, {"to": "elsewhere.example.test"}])
async def test_a_token_ends_with_the_source_or_the_host_that_it_was_issued_for(change):
    async with gateway(POLICY) as bench:
        token = await issued(bench, 0)
        await bench.change({"secrets": {"TOKEN": {**POLICY["secrets"]["TOKEN"], **change}}}, OTHER=KEY[::-1])
        assert (await bench.get(headers={"Authorization": token})).reason == "foreign_credential"


async def test_only_the_requests_under_from_issue_tokens_and_headers_can_hold_them():
    capture = {"fields": ["x-token"], "from": {"host": AUTH, "paths": "/token"}, "to": HOST}
    async with gateway({"secrets": {"TOKEN": {"to": AUTH, "capture": capture}}}) as bench:
        bench.replies_with(f"HTTP/1.1 304 Same\r\nX-Token: {ACCESS}\r\n\r\n".encode())
        token = (await bench.get("/a/../TOKEN", host=AUTH)).headers["x-token"]
        bench.handler = bench.answer_all
        assert (await bench.get("/page", bench.bearer, host=AUTH)).body == b"ok"
        await bench.get(headers={"Authorization": token})
        assert (token != ACCESS, bench.requests[-1].headers["authorization"]) == (True, ACCESS)
