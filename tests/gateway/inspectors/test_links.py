import pytest

from tests.support.bench import gateway

INDEX, FILES = "index.example.test", "files.example.test"
POLICY = {"allow": {"host": INDEX, "follow": ["links", "redirects"], "private": True}}


async def visit(bench, body=b"", headers=None, status="200 OK"):
    async def handler(peer):
        await peer.next_request()
        await peer.respond(body, {"Content-Type": "application/json", **(headers or {})}, status)

    bench.handler = handler
    await bench.get(host=INDEX)
    bench.handler = bench.answer_all


async def test_a_link_opens_only_downloads_of_packages_for_as_long_as_its_rule_stands():
    async with gateway(POLICY) as bench:
        assert (await bench.get("/a.whl", host=FILES)).status == 403
        await visit(
            bench,
            b'{"url": "https://%b/a.whl", "note": "\\"url\\":\\"https://sly.example.test/"}' % FILES.encode(),
        )
        assert (await bench.get("/p/b-1.0.tar.gz", host=FILES)).status == 200
        for method, host, path in (
            ("PUT", FILES, "/a.whl"),
            ("GET", FILES, "/a"),
            ("GET", FILES, "/x/../a.whl"),
            ("GET", "sly.example.test", "/a.whl"),
        ):
            assert (await bench.get(path, host=host, method=method)).status == 403
        await bench.change({"allow": INDEX})
        assert (await bench.get("/a.whl", host=FILES)).status == 403


@pytest.mark.parametrize(
    ("policy", "address", "reason"),
    [
        ({"allow": INDEX}, None, "not_allowed"),
        ({**POLICY, "deny": FILES}, None, "denied_by_rule"),
        (POLICY, "10.0.0.1", "private_address"),
        (POLICY, None, None),
    ],
)
async def test_a_redirect_is_followed_only_within_the_other_rules(policy, address, reason):
    async with gateway(policy) as bench:
        bench.answers = {FILES: [address]} if address else {}
        await visit(bench, headers={"Location": f"https://{FILES}/blob?a=1"}, status="302 Found")
        assert (await bench.get("/blob?a=1", host=FILES)).reason == reason


@pytest.mark.parametrize(
    ("target", "headers", "body", "status"),
    [
        ("/f%20g?sig=a%2Fb~", {}, b"", 200),
        ("/f%20g?sig=a%2fb%7E", {"Content-Length": "0"}, b"", 200),
        ("/f%20g?sig=a/b~", {}, b"", 403),
        ("/f%20g?other=2", {}, b"", 403),
        ("/f%20g", {}, b"", 403),
        ("/f%20g?sig=a%2Fb~&more=data", {}, b"", 403),
        ("/f%20g?sig=a%2Fb~", {}, b"data", 403),
        ("/f%20g?sig=a%2Fb~", {"Connection": "Upgrade", "Upgrade": "websocket"}, b"", 403),
        ("/f%20g?sig=a%2Fb~", {"X-HTTP-Method-Override": "PUT"}, b"", 403),
    ],
)
async def test_a_redirect_opens_only_its_url_with_no_body(target, headers, body, status):
    async with gateway(POLICY) as bench:
        await visit(bench, headers={"Location": f"https://{FILES}/f g?sig=a%2Fb~#part"}, status="302 Found")
        assert (await bench.get(target, headers, host=FILES, body=body)).status == status


async def test_a_link_is_worth_only_what_its_rule_says_now():
    async with gateway(POLICY) as bench:
        bench.answers = {INDEX: ["10.0.0.1"], FILES: ["10.0.0.1"]}
        await visit(bench, b'{"url": "https://%b/a.whl"}' % FILES.encode())
        assert (await bench.get("/a.whl", host=FILES, body=b"data")).reason == "not_allowed"
        assert (await bench.get("/a.whl", host=FILES)).status == 200
        await bench.change({"allow": {"host": INDEX, "follow": "links"}})
        assert (await bench.get("/a.whl", host=FILES)).reason == "private_address"
        await bench.change({"allow": {"host": INDEX, "follow": "redirects", "private": True}})
        assert (await bench.get("/a.whl", host=FILES)).reason == "not_allowed"
