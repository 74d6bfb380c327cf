"""Reads what a verifier wrote, and adds up a trial's steps."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from keyless.spec.errors import TaskError

type Rewards = dict[str, float]

NAMES = ("reward.json", "reward.txt")

_MOST_BYTES = 64 * 1024


def read_rewards(folder: Path) -> Rewards:
    path = next((path for name in NAMES if (path := folder / name).exists()), None)
    if path is None:
        raise TaskError(
            "the verifier wrote neither /logs/verifier/reward.json nor reward.txt: see verifier.log"
        )
    try:
        if path.is_symlink() or path.stat().st_size > _MOST_BYTES:
            raise ValueError
        text = path.read_text("utf-8-sig")
        rewards = json.loads(text) if path.suffix == ".json" else {"reward": float(text)}
        if rewards and all(
            isinstance(value, int | float) and math.isfinite(value) for value in rewards.values()
        ):
            return {name: float(value) for name, value in rewards.items()}
    except (ValueError, AttributeError, OSError, OverflowError, RecursionError):
        pass
    wanted = "an object of names and finite numbers" if path.suffix == ".json" else "one finite number"
    raise TaskError(f"the verifier's {path.name} is not {wanted}")


def combined(steps: Sequence[Rewards], strategy: str) -> Rewards:
    if strategy == "final":
        return steps[-1]
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: statistics.mean(step.get(name, 0.0) for step in steps) for name in names}


def passes(rewards: Rewards) -> bool:
    return rewards["reward"] >= 1 if "reward" in rewards else all(value >= 1 for value in rewards.values())
