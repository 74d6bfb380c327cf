from ipaddress import ip_address

from hypothesis import given, strategies as st
from mitmproxy.dns import DNSMessage
from trio import run

from keyless.cli.report import summary_lines
from keyless_gateway import Summary, dns, limits
from keyless_gateway.audit.reader import read_rows
from tests.support.bench import dns_query, gateway
from tests.support.peers import Raw
from tests.support.pki import HOST


def ask(bench, name, record_type=1):
    return DNSMessage.unpack(dns.answer(bench.session, dns_query(name, record_type)))


def recorded(bench):
    return [(row["host"], row["verdict"]) for row in read_rows(bench.session.log.path)]


async def test_every_name_gets_its_own_address_and_one_row_and_nobody_is_asked():
    async with gateway() as bench:
        names = [HOST, HOST.upper(), "denied.example.test", HOST]
        addresses = [ask(bench, name).answers[0].ipv4_address for name in names]
        assert addresses[0] == addresses[1] == addresses[3] != addresses[2]
        assert all(address.is_global and not address.is_reserved for address in addresses)
        assert recorded(bench) == [(HOST, "allow"), ("denied.example.test", "deny")]
        assert bench.lookups == []


async def test_other_record_types_get_an_empty_answer_and_odd_names_none():
    async with gateway() as bench:
        assert [(m.response_code, m.answers) for m in (ask(bench, HOST, 28), ask(bench, HOST, 65))] == [
            (0, [])
        ] * 2
        assert dns.answer(bench.session, dns_query("a b\x1b\xff.test"))[3] & 15 == 3
        assert dns.answer(bench.session, dns_query("xn--strae-oqa.test"))[3] & 15 == 0
        assert [host for host, _ in recorded(bench)] == [HOST, "a b\x1b\\xff.test", "xn--strae-oqa.test"]


async def test_a_lookup_that_a_client_cannot_do_without_is_explained_once():
    async with gateway() as bench:
        assert [ask(bench, "_mongodb._tcp.db.example.test", 33).answers for _ in range(2)] == [[], []]
        (line,) = summary_lines(Summary().add_all(read_rows(bench.session.log.path)))
        assert all(words in line for words in ("(1, dns_type)", "SRV", "Look them up on the host"))


async def test_names_under_localhost_and_those_of_services_stay_inside():
    async with gateway() as bench:
        bench.handle.keep_inside(["db"])
        names = ("app.localhost", "LOCALHOST", "db")
        assert {str(ask(bench, name).answers[0].ipv4_address) for name in names} == {"127.0.0.1"}
        assert recorded(bench) == []


async def test_queries_over_tcp_are_answered():
    async with gateway() as bench:
        client, query = Raw(bench.dial("198.18.0.1", 53)), dns_query(HOST)
        await client.send(len(query).to_bytes(2) + query)
        answer = DNSMessage.unpack((await client.receive())[2:]).answers[0]
        assert answer.ipv4_address == ip_address("28.200.0.2")


async def test_names_past_the_limit_are_refused_with_one_row(monkeypatch):
    monkeypatch.setattr(limits, "DNS_NAMES", 3)
    async with gateway() as bench:
        assert [ask(bench, f"n{n}.test").response_code for n in (0, 1, 2, 3, 4, 0)] == [0, 0, 0, 5, 5, 0]
        assert len(recorded(bench)) == 4


@given(st.lists(st.tuples(st.integers(0, 33), st.integers(0, 255)), max_size=4), st.integers(0, 40))
def test_a_damaged_query_never_faults(changes, length):
    query = bytearray(dns_query(HOST))
    for position, byte in changes:
        query[position] = byte

    async def check():
        async with gateway() as bench:
            reply = dns.answer(bench.session, bytes(query[:length]))
            assert reply is None or (reply[:2] == query[:2] and reply[3] & 15 != 2)

    run(check)
