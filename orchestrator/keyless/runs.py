"""Where the audit logs of past runs are found."""

import os
from datetime import UTC, datetime
from pathlib import Path

from keyless.errors import UsageError
from keyless.settings import Settings


def new_run_id() -> str:
    """Ids sort in the order that runs began."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03x}{os.urandom(2).hex()}"


def log_path(settings: Settings, run_id: str) -> Path:
    return settings.state_folder("runs") / f"{run_id}.jsonl"


def all_logs(settings: Settings) -> list[Path]:
    return sorted((settings.state_dir / "runs").glob("*.jsonl"))


def find_log(settings: Settings, file_or_run: str | None) -> Path:
    """A file, the run whose id starts or ends with the text, or by default the last run."""
    if file_or_run and ("/" in file_or_run or Path(file_or_run).is_file()):
        return Path(file_or_run)
    logs = all_logs(settings)
    if file_or_run is None:
        if not logs:
            raise UsageError("there is no run yet: start one with `keyless run` or `keyless demo`")
        return logs[-1]
    found = [log for log in logs if log.stem.startswith(file_or_run) or log.stem.endswith(file_or_run)]
    if len(found) > 1:
        raise UsageError(
            f"{file_or_run} could be any of {len(found)} runs, such as {found[-1].stem}: give more"
        )
    if not found:
        raise UsageError(f"{file_or_run} is neither a file nor a run in {settings.state_dir / 'runs'}")
    return found[0]
