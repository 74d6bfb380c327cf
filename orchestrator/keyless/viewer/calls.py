"""What the page can ask and do."""

import getpass
import math
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import trio

from keyless.host import runs
from keyless.library.named import running
from keyless.spec.errors import UsageError
from keyless.spec.settings import Settings
from keyless.viewer.scan import Scan
from keyless_gateway import Filter, is_live
from keyless_policies.additions import from_advice

FILE = "file"  # what the page calls a log that was given by its path

_SCANS_KEPT = 6
_CHECKED_IN_THE_LIST_BYTES = 2_000_000
_LINES_SHOWN, _ALL_LINES_SHOWN = 8, 1000


class Calls:
    def __init__(self, settings: Settings, chosen: Path | None, key: Path | None) -> None:
        self._settings, self._chosen, self._key_file = settings, chosen, key
        self._scans: dict[object, Scan] = {}
        self._turn = threading.Lock()
        self._describe = lru_cache(maxsize=10_000)(lambda log, stamp: self._described(log))
        self.first = next((name for name, log in self._logs().items() if log == chosen), None)
        if chosen:
            runs.open_log(settings, chosen, runs.public_key(settings, key))

    def overview(self, run: str = "", count: str = "50") -> object:
        """The newest runs, the one that is shown, and every request that waits."""
        logs = self._logs()
        shown = dict.fromkeys([*list(logs)[: int(count)], *logs.keys() & {run}])
        listed = [
            {**self._describe(logs[name], stamp := _stamp(logs[name])), "run": name, "stamp": str(stamp)}
            for name in shown
        ]
        return {
            "runs": listed,
            "more": len(logs) - len(listed),
            "asks": trio.run(running.waiting_asks, self._settings),
        }

    def view(self, run: str, before: str = "", dns: str = "", whole: str = "", **filters: str) -> object:
        if not (path := self._logs().get(run)):
            raise UsageError("there is no such run")
        lists = {name: filters.pop(name, "").replace(",", " ").split() for name in ("host", "secret")}
        lists["program"] = list(filter(None, [filters.pop("program", "")]))
        wanted, ceiling = Filter.parse(**lists, **filters), int(before) if before else math.inf  # type: ignore[arg-type]
        reader = runs.open_log(self._settings, path, runs.public_key(self._settings, self._key_file))
        with self._turn:
            scan = self._scans.pop(
                key := (path, dns, *map(tuple, lists.values()), *sorted(filters.items())), None
            )
            if not scan or scan.is_stale(reader) or not scan.reaches(ceiling):
                scan = Scan(reader, wanted, bool(dns), ceiling)
            self._scans = {**dict(list(self._scans.items())[1 - _SCANS_KEPT :]), key: scan}
            return scan.view(self._settings, ceiling, _ALL_LINES_SHOWN if whole else _LINES_SHOWN)

    def answer(self, ask: str, allows: bool, always: bool) -> None:
        by = f"{getpass.getuser()} (page)"
        trio.run(
            partial(running.answer, self._settings, ask, allows=allows is True, always=always is True, by=by)
        )

    def allow(self, run: str, advice: list[dict[str, str]]) -> None:
        """The rules are those that the page has shown."""

        async def add(run_id: str | None) -> None:
            if not (found := run_id and await running.find_run(self._settings, run_id)):
                raise UsageError("that run has ended: add the rule to its policy")
            await found[0].allow([from_advice(each["under"], each["rule"]) for each in advice])

        trio.run(add, runs.run_of(runs.open_log(self._settings, self._logs()[run], None)))

    def _logs(self) -> dict[str, Path]:
        """The only files that a request can name."""
        logs = {log.stem: log for log in runs.all_logs(self._settings)[::-1]}
        return {FILE: self._chosen, **logs} if self._chosen and self._chosen not in logs.values() else logs

    def _described(self, log: Path) -> dict[str, Any]:
        about = runs.describe(
            self._settings, log, runs.public_key(self._settings, self._key_file), _CHECKED_IN_THE_LIST_BYTES
        )
        return {**about, "name": str(log)} if log.parent != self._settings.state_dir / "runs" else about


def _stamp(log: Path) -> object:
    """It changes whenever the log's description could."""
    status = log.stat() if log.exists() else None
    return status and (status.st_ino, status.st_size, status.st_ctime_ns, is_live(log), runs.given_name(log))
