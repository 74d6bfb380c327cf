"""The audit logs in the state folder, one for each run."""

import math
import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from keyless.host.files import write_whole
from keyless.spec.errors import UsageError
from keyless.spec.settings import Settings
from keyless.version import VERSION
from keyless_gateway import AuditError, Reader, is_live, read_public_key, signing_key, verify

if TYPE_CHECKING:
    from keyless_gateway import Recording

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
_STATES = {"sealed": "ended", "open": "running", "unsealed": "crashed"}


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
    capture = capture_file(settings, run_id) if settings.capture and settings.state_folder("runs") else None
    return Recording(path, settings.state_folder("keys"), settings.log_size, sandbox, about, capture)


def link_log(settings: Settings, run_id: str, log: Path) -> None:
    """Lets `keyless log` find a run by its id, wherever its log is."""
    with suppress(OSError):
        (settings.state_folder("runs") / f"{run_id}.jsonl").symlink_to(log.absolute())


def changes_file(settings: Settings, run_id: str) -> Path:
    return settings.state_dir / "runs" / f"{run_id}.changes"


def capture_file(settings: Settings, run_id: str) -> Path:
    return settings.state_dir / "runs" / f"{run_id}.capture"


def replaced_files(settings: Settings, run_id: str) -> Path:
    """The folder that keeps what a copy out overwrote or deleted."""
    return settings.state_dir / "runs" / f"{run_id}.replaced"


def service_output(settings: Settings, run_id: str, service: str) -> Path:
    return settings.state_dir / "runs" / f"{run_id}.{service}.output"


def delete(settings: Settings, log: Path) -> None:
    shutil.rmtree(replaced_files(settings, log.stem), ignore_errors=True)
    beside = (
        changes_file(settings, log.stem),
        capture_file(settings, log.stem),
        *log.parent.glob(f"{log.stem}.*.output"),
    )
    for path in (*beside, log):
        path.unlink(missing_ok=True)


def public_key(settings: Settings, file: Path | None = None) -> Ed25519PublicKey | None:
    """By default this machine's, if it has signed any log."""
    folder = settings.state_dir / "keys"
    if file:
        return read_public_key(file)
    return signing_key(folder).public_key() if (folder / "audit.key").exists() else None


class Replaced(AuditError):
    """A run's file holds another run's log, which may well be whole."""


def open_log(settings: Settings, log: Path, key: Ed25519PublicKey | None) -> Reader:
    is_ours = log.parent == settings.state_dir / "runs"
    reader = Reader(log, key, is_ours=is_ours)
    if is_ours and (other := run_of(reader) or log.stem) != log.stem:
        raise Replaced(f"the log of {log.stem} is gone: {log.resolve()} now holds that of {other}")
    return reader


def kept_with(settings: Settings, reader: Reader, ending: str) -> Path | None:
    """One of its run's other files, which may have been handed over beside it."""
    if not (run := run_of(reader)):
        return None
    beside = reader.path.with_name(f"{run}.{ending}")
    return beside if beside.exists() else settings.state_dir / "runs" / beside.name


def run_of(reader: Reader) -> str | None:
    """Its id, which is safe in a path."""
    return run if _RUN_ID.fullmatch(run := str(reader.header.get("run"))) else None


def describe(
    settings: Settings, log: Path, key: Ed25519PublicKey | None, most_bytes: float = math.inf
) -> dict[str, Any]:
    """A line of `log ls`. A log that cannot be read still gets one. One over that size is `unchecked`."""
    header, size, state = {}, 0, "missing"
    try:
        size, state = log.stat().st_size, "damaged"
        header = open_log(settings, log, key).header
        state = verify(log, key).state if size <= most_bytes else "open" if is_live(log) else "unchecked"
    except Replaced:
        state = "replaced"
    except (OSError, AuditError):
        pass
    command = header.get("command") or ""
    texts = {name: header.get(name) and str(header[name]) for name in ("time", "policy", "name")}
    return {
        "run": log.stem,
        **texts,
        "name": given_name(log) or texts["name"],
        "state": _STATES.get(state, state),
        "size": size,
        "command": shlex.join(map(str, command)) if isinstance(command, list) else str(command),
        "partial": header.get("partial"),
    }


def name_of(log: Path) -> object:
    """Its sandbox's."""
    with suppress(AuditError):
        return Reader(log).header.get("name")
    return None


def given_name(log: Path) -> str | None:
    with suppress(OSError):
        return log.with_suffix(".name").read_text(errors="replace")
    return None


def give_name(settings: Settings, log: Path, name: str) -> None:
    if log not in (logs := all_logs(settings)):
        raise UsageError(f"{log} is a file, and only runs have names: `keyless log ls` lists them")
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError("a run's name has up to 64 letters, digits, dots, hyphens and underscores")
    if name == "last":
        raise UsageError("`last` is always the newest run: choose another name")
    for other in (each for each in logs if each != log and name in (given_name(each), name_of(each))):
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
    return sorted(log for log in (settings.state_dir / "runs").glob("*.jsonl") if _RUN_ID.fullmatch(log.stem))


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
        named = [log for log in logs if name_of(log) == file_or_run]
    found = named[-1:] or (logs[-1:] if file_or_run == "last" else found)
    if len(found) > 1:
        raise UsageError(
            f"{file_or_run} could be any of {len(found)} runs, such as {found[-1].stem}: give more"
        )
    if not found:
        raise UsageError(f"{file_or_run} is neither a file nor a run in {settings.state_dir / 'runs'}")
    return found[0]
