"""The output folder of a run of trials."""

import json
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from keyless.host.files import write_whole
from keyless.host.text import dollars, printable
from keyless.spec.errors import UsageError

STATUSES = ("pass", "fail", "timeout", "tampered", "error")
_MARKER, _ERRORS, _RESULT = ".keyless-trials", ".errors", "result.json"


class Result(BaseModel):
    format: int = 1
    task: str
    attempt: int
    agent: str
    status: Literal["pass", "fail", "timeout", "tampered", "error"] = "error"
    rewards: dict[str, float] | None = None
    cause: Literal["task", "image", "oom", "sandbox", "model", "network"] | None = None  # of an error
    error: str | None = None
    seconds: float = 0
    refused: list[str] = []
    notes: list[str] = []
    steps: list[dict[str, Any]] = []
    model: str | None = None
    tokens: dict[str, int] | None = None  # the agent's, as the gateway counted them
    cost_usd: float | None = None
    tries: int = 1
    inputs: str = ""  # a digest of the task, the agent and the policy
    choices: dict[str, str] = {}  # a digest of each other thing that can change a score

    def line(self) -> str:
        rewards = ", ".join(f"{name} {value:g}" for name, value in (self.rewards or {}).items())
        facts = filter(
            None,
            [
                rewards,
                f"{self.seconds:g} s",
                dollars(self.cost_usd) if self.cost_usd else "",
                self.error and self.error.split("\n")[0],
            ],
        )
        return printable(f"{self.status:7} {self.task} #{self.attempt}: {'; '.join(facts)}")


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = folder / ".lock"

    def claim(self) -> None:
        """Unfinished trials in it get deleted, so it must be empty or ours."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not (self.folder / _MARKER).exists() and any(self.folder.iterdir()):
                raise UsageError(
                    f"{self.folder} holds other files: give --out a new folder, or one from an earlier run"
                )
            (self.folder / _MARKER).touch()
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}") from None

    def place(self, result: Result) -> Path:
        return self.folder / result.task / str(result.attempt)

    def finished(self, wanted: Result) -> Result | None:
        """An error says nothing of the agent, so that trial runs again."""
        try:
            earlier = Result.model_validate_json((self.place(wanted) / _RESULT).read_bytes())
        except (OSError, ValidationError):
            return None
        if earlier.status == "error":
            return None
        if earlier.inputs != wanted.inputs:
            raise _mixed(self.place(wanted), "agent, policy or version of that task")
        return earlier

    def check_choices(self, choices: Mapping[str, str]) -> None:
        """Against every result in it, as a run may name only some of its tasks."""
        for earlier in (each for each in self.read(may_be_empty=True) if each.status != "error"):
            if other := [
                name for name, digest in earlier.choices.items() if choices.get(name, digest) != digest
            ]:
                raise _mixed(self.place(earlier), " and ".join(other))

    def read(self, *, may_be_empty: bool = False) -> list[Result]:
        """A sandbox chose the names below an attempt's folder, so nothing there is taken for a result."""
        found = []
        for parent, folders, files in self.folder.walk():
            if parent.name.isdigit() and (_RESULT in files or "audit.jsonl" in files):
                folders.clear()
                try:
                    found += (
                        [Result.model_validate_json((parent / _RESULT).read_bytes())]
                        if _RESULT in files
                        else []
                    )
                except (OSError, ValidationError):
                    if not may_be_empty:
                        raise UsageError(
                            f"{parent / _RESULT} is damaged: run that folder's trials again, to replace it"
                        ) from None
            folders[:] = [name for name in folders if name != _ERRORS]
        if not (found or may_be_empty):
            raise UsageError(f"{self.folder} holds no results: name a folder that was given to --out")
        return found

    def failed_tries(self) -> Iterator[Result]:
        for parent, folders, files in (self.folder / _ERRORS).walk():
            if "error.json" in files:
                folders.clear()
                with suppress(OSError, ValidationError):
                    yield Result.model_validate_json((parent / "error.json").read_bytes())

    def begin(self, result: Result) -> Path:
        """A try that ended in an error is kept, with its log."""
        if ((place := self.place(result)) / _RESULT).exists():
            (kept := self.folder / _ERRORS / result.task).mkdir(parents=True, exist_ok=True)
            (place / _RESULT).rename(place / "error.json")
            place.rename(kept / f"{result.attempt}-{time.time_ns()}")
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir(parents=True)
        return place

    def save(self, result: Result) -> None:
        write_whole(self.place(result) / _RESULT, json.dumps(result.model_dump(), indent=1).encode())

    def summarise(self, results: Sequence[Result], planned: int) -> str:
        """Of all in the folder, as a run may name only some. Returns its last line."""
        left = planned - len(results)
        results = list(
            {(each.task, each.attempt): each for each in (*self.read(may_be_empty=True), *results)}.values()
        )
        counts = Counter(result.status for result in results)
        totals = ", ".join(f"{counts[status]} {status}" for status in STATUSES)  # type: ignore[index]
        totals += f", {left} not run" * (left > 0)
        scored = [each.rewards or {"reward": 0} for each in results if each.status != "error"]
        if scores := [each["reward"] for each in scored if "reward" in each]:
            totals += f"; mean reward {sum(scores) / len(scores):.3g} over {len(scores)}"
        if cost := sum(each.cost_usd or 0 for each in (*results, *self.failed_tries())):
            totals += f"; {dollars(cost)}"
        lines = [
            line
            for result in sorted(results, key=lambda each: (each.task, each.attempt))
            for line in (result.line(), *(f"        {printable(note)}" for note in result.notes))
        ]
        write_whole(
            self.folder / "summary.txt", "".join(f"{line}\n" for line in (*lines, "", totals)).encode()
        )
        return totals


def _mixed(place: Path, what: str) -> UsageError:
    return UsageError(f"{place} holds a result for another {what}: delete it, or give --out a new folder")
