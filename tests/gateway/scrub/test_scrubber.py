import base64
import html
import json
import string
from functools import partial
from urllib.parse import quote, quote_plus

import pytest
import trio
from hypothesis import assume, given, settings, strategies as st

from keyless_gateway import Facts, Sighting, admit, open_session
from keyless_gateway.scrub.needle import Needle, ShortNeedle, resized
from keyless_gateway.scrub.scrubber import Scrubber, StreamScrubber
from keyless_gateway.secrets import escapes
from keyless_gateway.secrets.placeholders import make_placeholder
from keyless_policies.decide import Request
from keyless_policies.load import load_policy

TOKEN = string.ascii_letters + string.digits + "-_/+=."
prefixes = st.sampled_from(["", "ghp_", "sk-", "1//"])


@st.composite
def keys(draw, alphabets=(TOKEN, TOKEN + ' "\\%~?>é')):
    prefix, alphabet = draw(prefixes), draw(st.sampled_from(alphabets))
    random = draw(st.randoms(use_true_random=True))
    return prefix, prefix + "".join(random.choices(alphabet, k=draw(st.integers(12, 30))))


def scrubber_for(prefix, key):
    placeholder = (prefix.encode() + b"PlaceHolder" * 9)[: len(key.encode())]
    return Scrubber([Needle(key.encode(), placeholder, prefix.encode())]), placeholder


def streamed(scrubber, chunks, *, keep_length=False):
    stream = StreamScrubber(scrubber, keep_length=keep_length)
    return b"".join(map(stream.feed, chunks)) + stream.feed(b"", ends_message=True)


def at_every_split(scrubber, data, **options):
    splits = [[data[:at], data[at:]] for at in range(len(data) + 1)] + [[bytes([byte]) for byte in data]]
    return {streamed(scrubber, chunks, **options) for chunks in splits}


TEXT_FORMS = [
    str,
    quote,
    quote_plus,
    lambda key: "".join(c if c.isalnum() and c.isascii() else quote(c, safe="").lower() for c in key),
    lambda key: json.dumps(key)[1:-1],
    lambda key: json.dumps(key, ensure_ascii=False)[1:-1].replace("/", "\\/"),
    lambda key: json.dumps(key)[1:-1].replace("+", "\\u002B").replace("=", "\\u003d"),
]


@settings(max_examples=200)
@given(keys(), st.sampled_from(TEXT_FORMS), st.sampled_from(["", "x", "ghp_sk-", '{"a": "', "\n"]))
def test_text_forms_become_the_placeholder_at_every_split(key, form, around):
    scrubber, placeholder = scrubber_for(*key)
    data = f"{around}{form(key[1])}{around}{form(key[1])}".encode()
    assert at_every_split(scrubber, data) == {(around.encode() + placeholder) * 2}
    assert {len(each) for each in at_every_split(scrubber, data, keep_length=True)} == {len(data)}


@settings(max_examples=200)
@given(keys(), st.binary(max_size=5), st.binary(max_size=5), st.sampled_from([None, b"-_"]))
def test_base64_decodes_to_the_placeholder_at_every_alignment_and_split(key, before, after, alphabet):
    scrubber, placeholder = scrubber_for(*key)
    (clean,) = at_every_split(scrubber, base64.b64encode(before + key[1].encode() + after, alphabet))
    assert base64.urlsafe_b64decode(clean) == before + placeholder + after


@given(keys(), st.binary(max_size=60))
def test_other_bytes_pass_unchanged(key, data):
    data += key[1].encode()[:-2]
    assert at_every_split(scrubber_for(*key)[0], data) == {data}


@given(
    keys((TOKEN,)), st.randoms(use_true_random=True), st.text(TOKEN + " \n", max_size=20), st.integers(1, 11)
)
def test_what_is_held_back_does_not_depend_on_the_secret(key, random, before, guessed):
    prefix, real = key
    other = prefix + "".join(random.choices(TOKEN, k=len(real) - len(prefix)))
    guess = real[: len(prefix) + guessed].encode()
    for probe in (guess, base64.b64encode(guess).rstrip(b"=")):
        streams = [StreamScrubber(scrubber_for(prefix, each)[0], keep_length=False) for each in (real, other)]
        assert len({stream.feed(before.encode() + probe) for stream in streams}) == 1


@pytest.mark.parametrize("prefix", ["", "ghp_"])
@pytest.mark.parametrize("event", [b"data: ghp_abc\n\n", b'{"text": "hello"}', b"token "])
def test_a_finished_event_is_never_held_back(prefix, event):
    scrubber, _ = scrubber_for(prefix, prefix + "made0up0key0123456")
    assert StreamScrubber(scrubber, keep_length=False).feed(event) == event


def test_a_value_that_starts_with_another_is_scrubbed_whole():
    short, long = b"made-up-value-1", b"made-up-value-1-and-its-tail"
    scrubber = Scrubber([Needle(short, b"S" * len(short)), Needle(long, b"L" * len(long))])
    assert at_every_split(scrubber, long + b" " + short) == {b"L" * len(long) + b" " + b"S" * len(short)}


def test_the_held_part_is_bounded():
    stream = StreamScrubber(scrubber_for("", "made0up0key0123456")[0], keep_length=False)
    assert len(stream.feed(b"a" * 100_000)) >= 100_000 - 6 * 18


def test_placeholders_keep_the_prefix_and_length_and_differ():
    made = {make_placeholder(b"ghp_", 40) for _ in range(50)}
    assert (len(made), {(each[:4], len(each)) for each in made}) == (50, {(b"ghp_", 40)})


@given(
    st.sampled_from([0, 64]),
    st.lists(
        st.sampled_from([b" ", b"-", b"\n", b"a-long-run-of-token-characters", b"\xff", *range(8)]),
        max_size=200,
    ),
)
def test_with_many_secrets_the_same_is_found_as_by_each_alone(crowd, parts):
    values = [b"ghp_Zq8Xw3Vt6Rs9Pm2Lk5", b"short/runs+only/here", b"0123456789ab", b"sk-" + b"Xy7" * 30]
    forms = [*values, *(base64.b64encode(b"?" + value) for value in values)]
    data = b"".join(forms[part] if isinstance(part, int) else part for part in parts)
    earlier = [b"made-up-earlier-token-%05d" % number for number in range(crowd)]
    scrubber = Scrubber([Needle(value, b"x" * len(value)) for value in (*earlier, *values)])
    assert {*scrubber._needles.suspects(data)} >= {needle for needle in scrubber.needles if needle.find(data)}


ECHOES = [
    bytes,
    lambda sent: json.dumps(sent.decode()).encode(),
    lambda sent: quote(sent, safe="").encode(),
    lambda sent: html.escape(sent.decode()).encode(),
]


@settings(max_examples=150)
@given(
    keys((string.printable[:95] + "é😀", TOKEN + "&<'\"")),
    st.sampled_from([(place, each) for place, forms in escapes.BY_PLACE.items() for each in forms]),
    st.sampled_from(ECHOES),
)
def test_whatever_the_gateway_can_send_is_scrubbed_from_an_echo(key, how, echo):
    value, (place, escape) = key[1].strip(), how
    assume(len(value.encode()) >= 12)
    policy = load_policy({"secrets": {"TOKEN": {"to": "a.test", "in": place}}})
    vault = trio.run(partial(open_session, policy, {"TOKEN": value}, host_variables={}))._session.vault
    placeholder = vault.placeholders()["TOKEN"].encode()
    facts = Facts((swap := Sighting("TOKEN", place, "authorization" * (place == "header")),))
    sent = vault.swap(
        admit(vault.snapshot, Request("a.test", 443, "POST", "/"), facts), swap, placeholder, escape
    )
    assert sent == escape(value.encode())
    (clean,) = at_every_split(vault.scrubber, b"\n" + echo(sent) + b"\n")
    assert clean.strip(b'\n"') == placeholder
    (clean,) = at_every_split(vault.scrubber, base64.b64encode(b"user:" + sent))
    assert base64.b64decode(clean) == b"user:" + resized(placeholder, len(sent))


@given(st.text(), st.binary(), st.sampled_from(["", "text/xml", "application/json", "x-www-form-urlencoded"]))
def test_a_body_gets_no_escaping_but_those_that_are_scrubbed(odd_type, content, usual_type):
    assert {escapes.for_content(each, content) for each in (odd_type, usual_type)} <= {
        *escapes.BY_PLACE["body"]
    }
    assert escapes.for_content("", content) in escapes.BY_PLACE["websocket"]


def test_a_stall_does_not_show_which_symbols_a_key_has():
    streams = [
        StreamScrubber(scrubber_for("", f"made-up{each}key-0123")[0], keep_length=False) for each in "!#@"
    ]
    assert {stream.feed(b"a guess!") for stream in streams} == {b"a "}


@settings(max_examples=100)
@given(keys((TOKEN + "?>~" * 9,)), st.binary(max_size=5), st.binary(max_size=5), st.sampled_from(range(3)))
def test_base64_is_scrubbed_when_its_signs_are_escaped(key, before, after, form):
    plus, slash = [(b"%2B", b"%2f"), (b"\\u002B", b"\\/"), (b"&#43;", b"&#x2F;")][form]
    scrubber, placeholder = scrubber_for(*key)
    data = base64.b64encode(before + key[1].encode() + after).replace(b"+", plus).replace(b"/", slash)
    (clean,) = at_every_split(scrubber, data)
    assert base64.b64decode(clean.replace(plus, b"+").replace(slash, b"/")) == before + placeholder + after


def test_a_plain_word_counts_only_where_a_password_would_stand():
    scrubber = Scrubber([ShortNeedle(b"postgres", b"PLACEHLD", ["PGPASSWORD"], "PGPASSWORD")])
    text = b"postgres/init.sql image: postgres PGPASSWORD=%b postgres://postgres:%b@db"
    assert scrubber.scrub(text % (b"postgres", b"postgres"))[0] == text % (b"PLACEHLD", b"PLACEHLD")
