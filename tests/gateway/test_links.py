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
        await bench.session.set_policy(bench.policy({"allow": INDEX}), {})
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
