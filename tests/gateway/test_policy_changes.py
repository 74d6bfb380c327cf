import pytest

from keyless_gateway.errors import SecretError
from tests.support.bench import BOUND, PUBLIC_ADDRESS, gateway
from tests.support.pki import HOST, KEY

OPEN = "open.example.test"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n"


async def change(bench, document, phase=None, **environ):
    await bench.session.set_policy(bench.policy(document), {"TOKEN": KEY, **environ}, phase)


async def open_stream(bench, host, headers=""):
    bench.replies_with(STREAM)
    client = await bench.http1(host)
    await client.send(f"GET /feed HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n".encode())
    await client.until(b"first")
    return client


@pytest.mark.parametrize(
    ("host", "policy", "reason"),
    [
        (OPEN, {}, "not_allowed"),
        (OPEN, {**BOUND, "deny": [{"host": OPEN, "paths": "/feed"}]}, "denied_by_rule"),
        (OPEN, {**BOUND, "deny": [PUBLIC_ADDRESS]}, "denied_by_rule"),
        (OPEN, {"secrets": {"TOKEN": {"to": OPEN}}}, "unscrubbable"),
        (OPEN, {**BOUND, "upstream": {"connect_to": {OPEN: "127.0.0.1:1"}}}, "upstream_failed"),
        (HOST, {"allow": [HOST]}, "not_allowed"),
        (HOST, {"allow": [HOST], "secrets": {"TOKEN": {"to": HOST, "phases": "verifier"}}}, "not_allowed"),
    ],
)
async def test_an_open_stream_that_the_new_policy_forbids_is_cut(host, policy, reason):
    async with gateway() as bench:
        client = await open_stream(bench, host, f"x-api-key: {bench.placeholder}\r\n" * (host == HOST))
        await change(bench, policy)
        assert not (await client.until_closed()).endswith(b"0\r\n\r\n")
        assert (await bench.row())["failure"] == reason


async def test_a_stream_that_is_still_allowed_goes_on():
    async with gateway() as bench:
        client = await open_stream(bench, OPEN)
        await change(bench, {"allow": [OPEN]}, "verifier")
        await bench.upstreams[0].send(b"4\r\nlast\r\n0\r\n\r\n")
        await client.until(b"last\r\n0\r\n\r\n")
        bench.handler = bench.answer_all
        assert (await client.request()).status == 200
        assert [row["phase"] for row in await bench.rows(2)] == ["main", "verifier"]


async def test_a_change_during_the_dial_is_obeyed():
    async def connect(address, port):
        await change(bench, {**BOUND, "deny": [PUBLIC_ADDRESS]})
        return await dial(address, port)

    async with gateway() as bench:
        dial, bench.connect = bench.connect, connect
        assert ((await bench.get(headers=bench.bearer)).reason, bench.requests) == ("denied_by_rule", [])


async def test_a_secret_that_left_the_policy_is_still_scrubbed_and_comes_back_the_same():
    async with gateway() as bench:
        placeholder = bench.placeholder
        await change(bench, {"allow": [HOST]})
        bench.replies_with(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(KEY), KEY.encode()))
        assert (await bench.get()).body == placeholder.encode()
        await change(bench, BOUND)
        assert bench.placeholder == placeholder


async def test_a_missing_secret_keeps_the_old_policy():
    async with gateway() as bench:
        with pytest.raises(SecretError, match="OTHER"):
            await change(bench, {"secrets": {"OTHER": {"to": OPEN}}})
        assert (await bench.get(headers=bench.bearer)).status == 200


async def test_a_secret_works_only_in_its_phases():
    policy = {"secrets": {"TOKEN": {"to": HOST, "phases": ["Verifier"]}}}
    async with gateway(policy) as bench:
        assert "main phase" in (await bench.get(headers=bench.bearer)).error
        assert (await bench.get()).reason == "not_allowed"
        await change(bench, policy, "verifier")
        assert (await bench.get(headers=bench.bearer)).status == 200
