"""Scores of result folders, with their uncertainty."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keyless.trials import rewards
from keyless.trials.results import STATUSES, Output, Result

_Z = 1.96


def reports(folders: Sequence[Path]) -> list[dict[str, Any]]:
    """Each later folder is compared with the first, on the tasks that both have scored."""
    found, first = list[dict[str, Any]](), dict[str, float]()
    for folder in folders:
        results = Output(folder).read()
        passes = defaultdict[str, list[bool]](list)
        for each in results:
            if each.status != "error":
                passes[each.task].append(
                    each.status == "pass"
                    or (each.status == "timeout" and rewards.passes(each.rewards or {"reward": 0}))
                )
        rates = {task: statistics.mean(each) for task, each in passes.items()}
        differences = [rate - first[task] for task, rate in rates.items() if task in first]
        first = first if found else rates
        most = min(map(len, passes.values()), default=0)
        found.append(
            {
                "folder": str(folder),
                **{
                    key: ", ".join(sorted({getattr(each, key) or "" for each in results}))
                    for key in ("agent", "model")
                },
                "tasks": len(passes),
                "unscored_tasks": len({each.task for each in results}) - len(passes),
                **{status: sum(each.status == status for each in results) for status in STATUSES},
                "pass_at": {
                    str(k): _share([pass_at(k, len(each), sum(each)) for each in passes.values()])
                    for k in sorted({1, 2, 5, 10, 100, most})
                    if 0 < k <= most
                },
                "difference": _difference(differences) if differences else None,
                **_usage([*results, *Output(folder).failed_tries()]),
            }
        )
    return found


def pass_at(k: int, attempts: int, passes: int) -> float:
    """The chance that k of these attempts, drawn without putting back, hold a pass."""
    return 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)


def _share(scores: Sequence[float]) -> dict[str, float]:
    """Wilson's 95% interval. Tasks are the sample, as attempts at one are not independent evidence about others."""
    mean, weight = statistics.mean(scores), _Z**2 / len(scores)
    middle, margin = mean + weight / 2, math.sqrt(weight * (mean * (1 - mean) + weight / 4))
    return {
        "mean": mean,
        "low": max((middle - margin) / (1 + weight), 0),
        "high": min((middle + margin) / (1 + weight), 1),
    }


def _difference(differences: Sequence[float]) -> dict[str, float]:
    """One imagined task each way keeps a few that agree from seeming certain."""
    padded = [*differences, -1, 1]
    middle, margin = statistics.mean(padded), _Z * statistics.stdev(padded) / math.sqrt(len(padded))
    mean = statistics.mean(differences)
    return {
        "tasks": len(differences),
        "mean": mean,
        "low": max(middle - margin, -1),
        "high": min(middle + margin, 1),
    }


def _usage(results: Sequence[Result]) -> dict[str, object]:
    used = [each for each in results if each.tokens]
    costs = [each.cost_usd for each in used]
    return {
        "tokens": {way: sum((each.tokens or {})[way] for each in used) for way in ("input", "output")},
        "cost_usd": None if None in costs else round(sum(filter(None, costs)), 6),
    }
