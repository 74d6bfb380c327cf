"""The audit logs in the state folder, one for each run."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keyless.host.files import write_whole
from keyless.spec.errors import UsageError
from keyless.spec.settings import Settings
from keyless.version import VERSION
from keyless_gateway import AuditError, Record, is_live, read_records

if TYPE_CHECKING:
    from keyless_gateway import Recording


def new_run_id() -> str:
    """Ids sort in the order that runs began."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03x}{os.urandom(2).hex()}"


def recording(
    settings: Settings, run_id: str, chosen: Path | None, sandbox: str, about: Mapping[str, object]
) -> "Recording":
    from keyless_gateway import Recording  # it brings trio, which reading a log does without

    about = {"run": run_id, "keyless": VERSION, **about}
    path = chosen or settings.state_folder("runs") / f"{run_id}.jsonl"
    return Recording(path, settings.state_folder("keys"), settings.log_size, sandbox, about)


def link_log(settings: Settings, run_id: str, log: Path) -> None:
    """Lets `keyless log` find a run by its id, wherever its log is."""
    with suppress(OSError):
        (settings.state_folder("runs") / f"{run_id}.jsonl").symlink_to(log.absolute())


def changes_file(settings: Settings, run_id: str) -> Path:
    return settings.state_dir / "runs" / f"{run_id}.changes"


def replaced_files(settings: Settings, run_id: str) -> Path:
    """The folder that keeps what a copy out overwrote or deleted."""
    return settings.state_dir / "runs" / f"{run_id}.replaced"


def service_output(settings: Settings, run_id: str, service: str) -> Path:
    return settings.state_dir / "runs" / f"{run_id}.{service}.output"


def delete(settings: Settings, log: Path) -> None:
    shutil.rmtree(replaced_files(settings, log.stem), ignore_errors=True)
    for path in (changes_file(settings, log.stem), *log.parent.glob(f"{log.stem}.*.output"), log):
        path.unlink(missing_ok=True)


def header_of(log: Path) -> Record:
    with closing(read_records(log)) as records:  # type: ignore[type-var]
        return next(records)


def describe(log: Path) -> dict[str, Any]:
    """A line of `log ls`. A log that cannot be read still gets one."""
    header, size, state = {}, 0, "missing"
    with suppress(OSError, AuditError):
        size, state = log.stat().st_size, "damaged"
        header = header_of(log)
        with log.open("rb") as file:
            file.seek(max(size - 300, 0))
            state = "running" if is_live(log) else "ended" if b',"type":"seal",' in file.read() else "crashed"
    command = shlex.join(map(str, header.get("command") or ()))
    facts = {name: header.get(name) for name in ("time", "policy", "partial")}
    return {
        "run": log.stem,
        "name": given_name(log) or header.get("name"),
        "state": state,
        "size": size,
        "command": command,
        **facts,
    }


def given_name(log: Path) -> str | None:
    with suppress(OSError):
        return log.with_suffix(".name").read_text(errors="replace")
    return None


def give_name(settings: Settings, log: Path, name: str) -> None:
    if log not in (logs := all_logs(settings)):
        raise UsageError(f"{log} is a file, and only runs have names: `keyless log ls` lists them")
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError("a run's name has up to 64 letters, digits, dots, hyphens and underscores")
    for other in (each for each in logs if each != log and given_name(each) == name):
        raise UsageError(f"the run {other.stem} already has that name: choose another")
    write_whole(log.with_suffix(".name"), name.encode())


def prunable(settings: Settings, keep: int, older_than: float) -> list[Path]:
    logs = all_logs(settings)[::-1][keep:]
    old = [
        log
        for log in logs
        if (log.stat() if log.exists() else log.lstat()).st_mtime <= time.time() - older_than
    ]
    return [log for log in old if not given_name(log) and not is_live(log)]


def all_logs(settings: Settings) -> list[Path]:
    return sorted((settings.state_dir / "runs").glob("*.jsonl"))


def find_log(settings: Settings, file_or_run: str | None) -> Path:
    """A file, a run by its name or the start or end of its id, or by default the last run."""
    if file_or_run and ("/" in file_or_run or Path(file_or_run).is_file()):
        return Path(file_or_run)
    logs = all_logs(settings)
    if file_or_run is None:
        if not logs:
            raise UsageError("there is no run yet: start one with `keyless run` or `keyless demo`")
        return logs[-1]
    found = [log for log in logs if log.stem.startswith(file_or_run) or log.stem.endswith(file_or_run)]
    named = [log for log in logs if given_name(log) == file_or_run]
    if not named and len(found) != 1:
        named = [log for log in logs if describe(log)["name"] == file_or_run]
    found = named[-1:] or (logs[-1:] if file_or_run == "last" else found)
    if len(found) > 1:
        raise UsageError(
            f"{file_or_run} could be any of {len(found)} runs, such as {found[-1].stem}: give more"
        )
    if not found:
        raise UsageError(f"{file_or_run} is neither a file nor a run in {settings.state_dir / 'runs'}")
    return found[0]
