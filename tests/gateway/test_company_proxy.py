import base64
from ipaddress import ip_address

import pytest

from keyless_policies.errors import PolicyError
from keyless_policies.model import Upstream
from keyless_policies.proxies import Proxies
from tests.support.bench import PUBLIC_ADDRESS, gateway
from tests.support.pki import HOST

PROXY = {"mode": "public", "upstream": {"proxy": "http://me:pass%40word@10.9.9.9:80"}}
CREDENTIALS = base64.b64encode(b"me:pass@word")


@pytest.mark.parametrize(
    ("host", "address", "through"),
    [
        ("a.test", PUBLIC_ADDRESS, True),
        ("x.corp.test", PUBLIC_ADDRESS, False),
        ("notcorp.test", PUBLIC_ADDRESS, True),
        ("b.test", "10.1.1.1", False),
        ("port.test", PUBLIC_ADDRESS, False),
        ("a.test", "127.0.0.1", False),
    ],
)
def test_the_hosts_variables_and_their_exceptions_are_the_default(host, address, through):
    environ = {"HTTPS_PROXY": "proxy.test:3128", "no_proxy": ".Corp.test, 10.0.0.0/8,port.test:443"}
    assert (
        bool(Proxies.of(Upstream(), environ).choose(host, 443, [ip_address(address)], plain=False)) == through
    )
    assert Proxies.of(Upstream(proxy="none"), environ) == Proxies()


def test_a_proxy_that_cannot_be_used_is_an_error_that_hides_its_password():
    with pytest.raises(PolicyError, match="ALL_PROXY") as caught:
        Proxies.of(Upstream(), {"ALL_PROXY": "socks5://me:hunter2@proxy.test:1080"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(("resolves", "target"), [(True, PUBLIC_ADDRESS), (False, HOST)])
async def test_it_is_asked_for_the_vetted_address_and_a_refusal_never_goes_direct(resolves, target):
    async def no_such_name(host):
        raise OSError("unknown")

    async with gateway(PROXY) as bench:
        bench.resolve = bench.resolve if resolves else no_such_name
        bench.replies_with(b"HTTP/1.1 403 %b\r\n\r\n" % CREDENTIALS)
        response = await bench.get()
        (request,) = bench.requests
        assert (request.target, request.headers["proxy-authorization"]) == (
            f"{target}:443",
            f"Basic {CREDENTIALS.decode()}",
        )
        assert (response.status, CREDENTIALS in response.body, bench.dials) == (
            502,
            False,
            [("10.9.9.9", 80)],
        )
        bench.answers = {"x.internal": ["10.0.0.1"]}
        assert (await bench.get(host="x.internal")).reason == "private_address"


async def test_plain_http_is_forwarded_and_the_proxys_password_never_comes_back():
    async with gateway(PROXY) as bench:
        bench.replies_with(b"HTTP/1.1 503 No\r\n\r\nYou sent %b" % CREDENTIALS, then_close=True)
        response = await bench.get("/a?b", port=80)
        assert (bench.requests[0].target, response.status, CREDENTIALS in response.body) == (
            f"http://{HOST}/a?b",
            503,
            False,
        )


@pytest.mark.parametrize(
    ("port", "answer", "words"),
    [
        (80, b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n", "other credentials"),
        (443, b"x" * 100_000, "no whole HTTP head"),
    ],
    ids=range(2),
)
async def test_a_proxys_own_failure_is_a_502(port, answer, words):
    async with gateway(PROXY) as bench:
        bench.replies_with(answer)
        response = await bench.get(port=port)
        assert (response.status, words in response.error) == (502, True), response.error
