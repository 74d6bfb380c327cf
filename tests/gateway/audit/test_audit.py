import stat
from contextlib import closing

import pytest

from keyless_gateway.audit import reader
from keyless_gateway.audit.entry import Entry
from keyless_gateway.errors import AuditError
from tests.support.logs import log_at


@pytest.fixture
def log(tmp_path):
    with closing(log_at(tmp_path / "audit.jsonl")) as log:
        yield log


def begun(log, number):
    entry = Entry(log, str, id=number, host=f"h{number}")
    entry.begin([])
    return entry


def test_the_log_is_private_and_rows_come_in_the_order_they_began(log):
    first, second, _ = (begun(log, number) for number in (1, 2, 3))
    second.status = first.status = 200
    second.end()
    first.end()
    rows = list(reader.read_rows(log.path))
    assert [(row["host"], row["status"], row["ms"] is None) for row in rows] == [
        ("h1", 200, False),
        ("h2", 200, False),
        ("h3", None, True),
    ]
    assert set(reader.FIELDS) <= set(rows[2])
    assert stat.S_IMODE(log.path.stat().st_mode) == 0o600


def test_a_long_exchange_does_not_keep_all_later_rows_in_memory(log, monkeypatch):
    monkeypatch.setattr(reader, "_REORDER_ROWS", 2)
    long, _ = begun(log, 1), begun(log, 2)
    for number in range(3, 8):
        begun(log, number).end()
    long.end()
    assert [row["id"] for row in reader.read_rows(log.path)] == [3, 4, 5, 6, 7, 1, 2]


def test_a_half_written_last_line_is_passed_over_and_a_damaged_one_is_named(log):
    begun(log, 1).end()
    whole = log.path.read_bytes()
    log.path.write_bytes(whole + b'{"type":"beg')
    assert len(list(reader.read_rows(log.path))) == 1
    log.path.write_bytes(whole + b"damage\n")
    with pytest.raises(AuditError, match=":5: "):
        list(reader.read_rows(log.path))


@pytest.mark.parametrize(
    ("content", "words"),
    [("", "empty"), ("allow: []\n", "not a keyless"), ('{"type":"run","format":9}\n', "upgrade")],
)
def test_another_kind_of_file_is_named_as_such(content, words, tmp_path):
    (path := tmp_path / "other").write_text(content)
    with pytest.raises(AuditError, match=words):
        list(reader.read_rows(path))


def test_an_existing_file_is_never_written_to(tmp_path):
    (path := tmp_path / "policy.yaml").write_text("precious")
    with pytest.raises(AuditError, match="already exists"):
        log_at(path)
    assert path.read_text() == "precious"
