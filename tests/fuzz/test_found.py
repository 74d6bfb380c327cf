"""The fuzzer's seeds, and every input that it has found to fail."""

from pathlib import Path

import pytest

from tests.fuzz.targets import SEEDS


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_the_target_holds(target):
    found = Path(__file__).with_name("found").glob(f"{target.__name__}-*")
    for data in (*SEEDS[target], *map(Path.read_bytes, found)):
        assert target(data) is None
