import socket
import ssl
import threading
from contextlib import suppress

import pytest
import trio

from keyless_gateway.network import SystemNetwork
from keyless_policies.errors import PolicyError
from keyless_policies.load import load_policy
from tests.support import pki
from tests.support.bench import gateway
from tests.support.peers import Raw
from tests.support.pki import HOST

DB = "db.example.test"
TCP = {"allow": {"host": f"{DB}:80", "protocol": "tcp"}}  # the test's upstream speaks no TLS on that port


async def greet_and_echo(peer):
    await peer.send(b"hello")
    await peer.send(await peer.until_closed())


async def test_the_server_speaks_first_half_close_survives_and_bytes_are_counted():
    async with gateway(TCP) as bench:
        bench.handler = greet_and_echo
        await (client := Raw(bench.dial(DB, 80))).until(b"hello")
        await client.send(b"abc")
        await client.stream.send_eof()
        assert (await client.until_closed(), client.was_reset) == (b"helloabc", False)
        row = await bench.row()
        assert (row["kind"], row["verdict"], row["sent"], row["received"]) == ("tcp", "allow", 3, 8)


@pytest.mark.parametrize(
    ("policy", "address", "reason"),
    [
        (TCP, "10.0.0.1", "private_address"),
        ({**TCP, "deny": {"host": DB, "methods": "DELETE"}}, None, "denied_by_rule"),
        ({**TCP, "deny": {"host": "93.184.0.0/16", "paths": "/x"}}, None, "denied_by_rule"),
        ({**TCP, "mode": "none"}, None, "not_allowed"),
        ({"mode": "public"}, None, "not_http"),
    ],
)
async def test_other_rules_still_hold(policy, address, reason):
    async with gateway(policy) as bench:
        bench.answers = {DB: [address]} if address else {}
        await (client := Raw(bench.dial(DB, 80))).send(b"\0\1\2")
        assert (await client.until_closed(), (await bench.row())["reason"], bench.dials) == (b"", reason, [])


@pytest.mark.parametrize(
    ("policy", "reason"),
    [({}, "not_allowed"), ({"allow": DB}, "not_http"), ({**TCP, "deny": DB}, "denied_by_rule")],
)
async def test_a_new_policy_cuts_a_tunnel(policy, reason):
    async with gateway(TCP) as bench:
        bench.handler = greet_and_echo
        await (client := Raw(bench.dial(DB, 80))).until(b"hello")
        await bench.change(policy)
        await client.until_closed()
        assert (client.was_reset, (await bench.row())["failure"]) == (True, reason)


@pytest.mark.parametrize(
    ("name", "reason"),
    [(DB, "allowed_by_rule"), ("other.example.test", "host_mismatch"), (None, "host_mismatch")],
)
async def test_tls_is_not_decrypted_and_its_name_must_match(name, reason):
    async with gateway({"allow": {"host": DB, "protocol": "tls"}}) as bench:
        pki.CA.configure_trust(
            context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )  # the upstream's own, as if pinned
        context.check_hostname = bool(name)
        stream = trio.SSLStream(bench.dial(DB), context, server_hostname=name)
        if name == DB:
            await stream.do_handshake()
            await stream.transport_stream.aclose()
        else:
            with pytest.raises(trio.BrokenResourceError):
                await stream.do_handshake()
        assert ((await bench.row())["reason"], bool(bench.dials)) == (reason, name == DB)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"allow": {"host": DB, "protocol": "tcp"}}, "needs a port"),
        ({"allow": {"host": DB, "protocol": "tls", "paths": "/a"}}, "cannot have"),
        ({"secrets": {"K": {"to": {"host": DB, "protocol": "tls"}}}}, "cannot be bound"),
        ({"secrets": {"K": {"to": DB}}, "allow": {"host": "*.example.test", "protocol": "tls"}}, "unread"),
    ],
)
def test_what_a_tunnel_cannot_do_is_an_error(policy, words):
    with pytest.raises(PolicyError, match=words):
        load_policy(policy)


async def test_an_upstream_may_be_ipv6():
    async with gateway() as bench:
        bench.answers = {pki.HOST: ["2606:2800:220:1::1"]}
        assert ((await bench.get()).status, bench.dials) == (200, [("2606:2800:220:1::1", 443)])


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_host_that_wants_a_client_certificate_is_explained(version, tmp_path):
    context = pki.server_context.__wrapped__()
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version

    def refuse(listener):
        with listener.accept()[0] as plain, suppress(OSError):
            with suppress(ssl.SSLError):
                context.wrap_socket(plain.dup(), server_side=True)
            while plain.recv(65536):
                pass

    async def ask(port):
        async with gateway({"allow": HOST, "upstream": {"connect_to": {HOST: f"127.0.0.1:{port}"}}}) as bench:
            bench.session.network = SystemNetwork()
            return (await bench.get()).body

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, args=[listener], daemon=True).start()
        body = trio.run(ask, listener.getsockname()[1])
    assert (b"a client certificate" in body, b"protocol: tls" in body) == (True, True), body
