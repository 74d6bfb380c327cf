from contextlib import asynccontextmanager

import pytest
import trio

from keyless_gateway import limits
from tests.support.bench import BOUND, gateway
from tests.support.calls import post, push_of, tool_call
from tests.support.pki import HOST, KEY

OTHER = "other.example.test"
POLICY = {
    **BOUND,
    "ask": [{"host": HOST, "methods": "DELETE"}, OTHER],
    "deny": [{"host": OTHER, "paths": "/never"}],
}


@asynccontextmanager
async def waiting(bench, *requests):
    """Gives the questions once all the requests wait, and a list that gets their responses."""

    async def run(request):
        responses.append(await request)

    responses = []
    async with trio.open_nursery() as nursery:
        for request in requests:
            nursery.start_soon(run, request)
        while sum(each["requests"] for each in bench.handle.asks()) < len(requests):
            await trio.sleep(0.005)
        yield bench.handle.asks(), responses


def answer(bench, ask, allows=True, always=False):
    assert bench.handle.answer(ask["id"], allows=allows, always=always, by="me")


@pytest.mark.parametrize(("allows", "reason"), [(True, None), (False, "declined")])
async def test_repeats_wait_as_one_question_and_nothing_leaves_before_its_answer(allows, reason):
    async with gateway(POLICY) as bench:
        async with waiting(bench, *(bench.get("/a", bench.bearer, method="DELETE") for _ in range(3))) as (
            (ask,),
            got,
        ):
            assert ((ask["host"], ask["path"], ask["secrets"]), bench.lookups) == (
                (HOST, "/a", ["TOKEN"]),
                [],
            )
            answer(bench, ask, allows)
        assert [each.reason for each in got] == [reason] * 3
        assert [each.headers["authorization"] for each in bench.requests] == [f"Bearer {KEY}"] * 3 * allows
        assert {row["answered_by"] for row in await bench.rows(3)} == {"me"}
        assert not bench.handle.answer(ask["id"], allows=True, always=False, by="me")


async def test_an_answer_covers_later_requests_only_if_it_is_for_always():
    async with gateway(POLICY) as bench:
        for always in (False, True):
            async with waiting(bench, bench.get("/a", method="DELETE")) as ((ask,), _):
                answer(bench, ask, always=always)
        bench.handle.take_questions(0.05, print)
        assert [(await bench.get(path, method="DELETE")).reason for path in ("/a", "/b")] == [
            None,
            "unanswered",
        ]


async def test_an_answer_binds_no_secret_and_opens_nothing_denied_or_private():
    async with gateway(POLICY) as bench:
        assert (await bench.get("/", bench.bearer, host=OTHER)).reason == "secret_misdirected"
        assert (await bench.get("/never", host=OTHER)).reason == "denied_by_rule"
        bench.answers[OTHER] = ["10.0.0.1"]
        async with waiting(bench, bench.get("/", host=OTHER)) as ((ask,), got):
            answer(bench, ask)
        assert (got[0].reason, bench.dials) == ("private_address", [])


async def test_only_the_same_body_is_a_repeat():
    async with (
        gateway(POLICY) as bench,
        waiting(bench, *(post(bench, "/", body, host=OTHER) for body in (b"a", b"a", b"b"))) as (asks, _),
    ):
        assert sorted(each["requests"] for each in asks) == [1, 2]
        for ask in asks:
            answer(bench, ask, False)


async def test_a_request_that_gives_up_has_a_verdict():
    async with gateway(POLICY) as bench:
        await (peer := await bench.http1(OTHER)).send(f"GET / HTTP/1.1\r\nHost: {OTHER}\r\n\r\n".encode())
        while not bench.handle.asks():
            await trio.sleep(0.005)
        await peer.stream.aclose()
        assert [(row["verdict"], row["reason"]) for row in await bench.rows()] == [("deny", "unanswered")]


async def test_only_so_many_wait():
    async with gateway(POLICY) as bench:
        many = (bench.get(f"/{number}", host=OTHER) for number in range(limits.WAITING_QUESTIONS))
        async with waiting(bench, *many) as (asks, _):
            assert (await bench.get("/more", host=OTHER)).reason == "limit_reached"
            for ask in asks:
                answer(bench, ask, False)


async def test_a_question_names_its_refs_or_tool_and_other_arguments_are_another_question():
    async with gateway(
        {**BOUND, "ask": [{"host": HOST, "push": "main"}, {"host": HOST, "paths": "/mcp", "tools": "drop"}]}
    ) as bench:
        assert (await post(bench, "/git-receive-pack", push_of("refs/heads/other"))).status == 200
        assert (await post(bench, "/mcp", tool_call("get"))).status == 200
        calls = (post(bench, "/mcp", tool_call("drop", table=name)) for name in "ab")
        async with waiting(bench, post(bench, "/git-receive-pack", push_of(":refs/heads/main")), *calls) as (
            asks,
            _,
        ):
            assert sorted(str(each["tool"] or each["refs"]) for each in asks) == [
                "[':refs/heads/main']",
                "drop",
                "drop",
            ]
            for ask in asks:
                answer(bench, ask, False)


@pytest.mark.parametrize(("key", "reason"), [("allow", None), ("deny", "denied_by_rule")])
async def test_a_new_policy_settles_what_waits(key, reason):
    async with gateway(POLICY) as bench:
        async with waiting(bench, bench.get("/", host=OTHER)) as (_, got):
            await bench.change({**BOUND, key: [OTHER]})
        assert got[0].reason == reason
