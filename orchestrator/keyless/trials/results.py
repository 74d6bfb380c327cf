"""The output folder of a run of trials."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from keyless.host.files import write_whole
from keyless.host.text import printable
from keyless.spec.errors import UsageError

STATUSES = ("pass", "fail", "timeout", "error")
_MARKER = ".keyless-trials"


class Result(BaseModel):
    format: int = 1
    task: str
    attempt: int
    agent: str
    status: Literal["pass", "fail", "timeout", "error"] = "error"
    rewards: dict[str, float] | None = None
    cause: Literal["task", "image", "oom", "sandbox"] | None = None  # of an error
    error: str | None = None
    seconds: float = 0
    refused: list[str] = []
    notes: list[str] = []
    steps: list[dict[str, Any]] = []
    inputs: str = ""  # a digest of the task and of how it was run

    def line(self) -> str:
        rewards = ", ".join(f"{name} {value:g}" for name, value in (self.rewards or {}).items())
        facts = filter(None, [rewards, f"{self.seconds:g} s", self.error and self.error.split("\n")[0]])
        return printable(f"{self.status:8}{self.task} #{self.attempt}: {'; '.join(facts)}")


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
            earlier = Result.model_validate_json((self.place(wanted) / "result.json").read_bytes())
        except (OSError, ValidationError):
            return None
        if earlier.status != "error" and earlier.inputs != wanted.inputs:
            raise UsageError(
                f"{self.place(wanted)} holds a result for another agent, policy or version of that task: "
                "delete it, or give --out a new folder"
            )
        return earlier if earlier.status != "error" else None

    def begin(self, result: Result) -> Path:
        shutil.rmtree(place := self.place(result), ignore_errors=True)
        place.mkdir(parents=True)
        return place

    def save(self, result: Result) -> None:
        write_whole(self.place(result) / "result.json", json.dumps(result.model_dump(), indent=1).encode())

    def summarise(self, results: Sequence[Result], planned: int) -> str:
        """Returns its last line."""
        counts = Counter(result.status for result in results)
        totals = ", ".join(f"{counts[status]} {status}" for status in STATUSES)  # type: ignore[index]
        totals += f", {planned - len(results)} not run" * (len(results) < planned)
        if scores := [
            each.rewards["reward"] for each in results if each.rewards and "reward" in each.rewards
        ]:
            totals += f"; mean reward {sum(scores) / len(scores):.3g} over the {len(scores)} that have one"
        lines = [
            line
            for result in sorted(results, key=lambda each: (each.task, each.attempt))
            for line in (result.line(), *(f"        {printable(note)}" for note in result.notes))
        ]
        write_whole(
            self.folder / "summary.txt", "".join(f"{line}\n" for line in (*lines, "", totals)).encode()
        )
        return totals
