import json
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, strategies as st

from keyless_gateway.audit import chain
from keyless_gateway.audit.entry import masked
from keyless_gateway.audit.reader import read_rows
from keyless_gateway.audit.verify import verify
from keyless_gateway.errors import AuditError
from tests.support.logs import SIGNER, add, log_at


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    with closing(log_at(path := tmp_path_factory.mktemp("log") / "log")) as log:
        for number in range(6):
            add(log, f"host{number}.test")
        assert verify(path, SIGNER.public_key()).state == "open"
    return path.read_bytes().splitlines(keepends=True)


def judged(path, lines, key=SIGNER):
    path.write_bytes(b"".join(lines))
    return verify(path, key.public_key())


def chained_anew(lines):
    previous = b""
    for number, line in enumerate(lines, 1):
        body = b'{"n":%d,' % number + line.rstrip()[: -chain.SUFFIX_BYTES].partition(b",")[2]
        previous = chain.link(previous, body)
        yield body + chain.HASH_FIELD + previous + b'"}\n'


@pytest.mark.parametrize(
    ("change", "state", "words"),
    [
        (lambda ls: ls, "sealed", "all 9 records"),
        (
            lambda ls: [b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n") for line in ls)],
            "sealed",
            "all 9 records",
        ),
        (lambda ls: [line.replace(b"host2", b"hostX") for line in ls], "tampered", "record 5 was edited"),
        (lambda ls: [line.replace(b'"n":5', b'"n":55') for line in ls], "tampered", "record 5 was edited"),
        (lambda ls: ls[:4] + ls[5:], "tampered", "record 5 was dropped"),
        (lambda ls: ls[1:], "tampered", "record 1 was dropped"),
        (lambda ls: [*ls[:3], ls[5], ls[4], ls[3], *ls[6:]], "tampered", "record 4 was reordered"),
        (lambda ls: [*ls[:4], *ls[3:]], "tampered", "record 4 was repeated"),
        (lambda ls: [*ls[:4], b"{}\n", *ls[4:]], "tampered", "inserted before record 5"),
        (lambda ls: [*ls, ls[3]], "tampered", "after the seal"),
        (lambda ls: chained_anew(ls[:4] + ls[5:]), "tampered", "records 3 to 8 were rewritten"),
        (lambda ls: chained_anew([ls[0], ls[1].replace(b"checkpoint", b"seal")]), "tampered", "rewritten"),
        (
            lambda ls: chained_anew([*ls[:-1], ls[-1].replace(b',"hash"', b',"a":1,"hash"')]),
            "tampered",
            "rewritten",
        ),
        (lambda ls: ls[:-1], "unsealed", "with no seal"),
        (lambda ls: [*ls[:5], ls[5][:40]], "unsealed", "in the middle of a record"),
    ],
)
def test_the_first_bad_record_is_named(lines, change, state, words, tmp_path):
    verdict = judged(tmp_path / "log", change(lines))
    assert (verdict.state, words in verdict.message) == (state, True), verdict


@given(data=st.data())
def test_no_changed_byte_passes_as_sealed(lines, tmp_path_factory, data):
    content = bytearray(b"".join(lines))
    content[data.draw(st.integers(0, len(content) - 2))] ^= data.draw(st.integers(1, 255))
    assert judged(tmp_path_factory.getbasetemp() / "flipped", [content]).state != "sealed"


def test_another_key_does_not_verify_and_a_crashed_log_opens(lines, tmp_path):
    assert "another key" in judged(tmp_path / "log", lines, Ed25519PrivateKey.generate()).message
    judged(tmp_path / "log", [*lines[:5], lines[5][:40]])
    assert [row["host"] for row in read_rows(tmp_path / "log")] == ["host0.test", "host1.test", "host2.test"]


@pytest.mark.parametrize(
    "field", [{"host": 5}, {"secrets": "x"}, {"secrets": [{}]}, {"sent": "1"}, {"time": None}]
)
def test_a_record_of_the_wrong_shape_is_named(lines, field, tmp_path):
    (tmp_path / "log").write_bytes(lines[0] + json.dumps(json.loads(lines[2]) | field).encode() + b"\n")
    with pytest.raises(AuditError, match="log:2"):
        list(read_rows(tmp_path / "log"))


def test_a_file_that_is_no_key_is_named(tmp_path):
    (tmp_path / "audit.key").write_text("no key")
    with pytest.raises(AuditError, match="not an Ed25519 key"):
        chain.signing_key(tmp_path)
    with pytest.raises(AuditError, match="not an Ed25519 public key"):
        chain.read_public_key(tmp_path / "audit.key")


def test_a_full_log_takes_no_new_request_and_is_still_sealed(tmp_path):
    with (
        closing(log_at(tmp_path / "log", most_bytes=2000)) as log,
        pytest.raises(AuditError, match="log_size"),
    ):
        for _ in range(20):
            add(log)
    assert (
        (tmp_path / "log").stat().st_size < 3000,
        verify(tmp_path / "log", SIGNER.public_key()).state,
    ) == (True, "sealed")


@pytest.mark.parametrize(
    ("path", "logged"),
    [
        ("/a?q=key&api_key=abcd&page=2", "/a?q=key&api_key=***4&page=2"),
        ("/a?X-Amz-Signature=ab;c&AWSAccessKeyId=ab", "/a?X-Amz-Signature=***4&AWSAccessKeyId=***2"),
        ("/token=plain", "/token=plain"),
    ],
)
def test_credential_like_query_values_are_masked(path, logged):
    assert masked(path) == logged
