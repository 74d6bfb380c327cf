import json

import pytest

from keyless_gateway.capturing import Captures


@pytest.mark.parametrize(("most_bytes", "kept"), [(0, 3), (16, 2), (15, 1)])
def test_exchanges_are_kept_up_to_the_limit_and_zero_is_no_limit(tmp_path, most_bytes, kept):
    path = tmp_path / "run.capture"
    captures = Captures(path, most_bytes, redactor=None)
    places = [captures.add({"n": n}) for n in range(3)]
    assert places[kept:] == [None] * (3 - kept)
    stored = path.read_bytes()
    assert [json.loads(stored[each["at"] :][: each["bytes"]]) for each in places[:kept]] == [
        {"n": n} for n in range(kept)
    ]
