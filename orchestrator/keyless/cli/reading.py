"""The logs that a command reads, and what it must say of them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from keyless.cli.console import NO
from keyless.host import runs
from keyless.host.text import printable, say
from keyless.spec.errors import UsageError
from keyless.spec.settings import configure
from keyless_gateway import AuditError, Reader, Verdict


def open_run(run: str | None, key: Path | None = None) -> Reader:
    return next(iter(Logs(run, False, key)))


@contextmanager
def acting_on(run: str | None) -> Iterator[Reader]:
    logs = Logs(run, False, None)
    yield (reader := next(iter(logs)))
    logs.verdicts[reader.path.stem] = reader.verdict
    logs.conclude()


class Logs:
    def __init__(self, run: str | None, every: bool, key: Path | None) -> None:
        self.settings = settings = configure().settings
        self.verdicts: dict[str, Verdict] = {}  # by run, once it has been read
        self._every = every
        self._key = runs.public_key(settings, key)
        self.paths = runs.all_logs(settings) if every else [runs.find_log(settings, run)]
        if every and run is not None:
            self.paths = [
                log for log in self.paths if run == runs.given_name(log) or self._may_be_of(run, log)
            ]
            if not self.paths:
                raise UsageError(f"no sandbox or run is named {run}: `keyless log ls` lists them")

    def __iter__(self) -> Iterator[Reader]:
        for path in self.paths:
            try:
                reader = runs.open_log(self.settings, path, self._key)
            except AuditError as error:
                if not self._every:
                    raise
                self.verdicts[path.stem] = Verdict(
                    "unverified" if path.is_symlink() else "tampered", f"it was not searched, as {error}", 0
                )
                continue
            if reader.header.get("partial"):
                whose = f"the log of {path.stem}" if self._every else "this log"
                say(
                    f"{whose} is partial: nothing confined its run, so it holds only what was sent through the proxy"
                )
            yield reader
            self.verdicts[path.stem] = reader.verdict

    def _may_be_of(self, name: str, log: Path) -> bool:
        """A log whose first line cannot be believed could be any sandbox's."""
        try:
            reader = runs.open_log(self.settings, log, self._key)
        except AuditError:
            return log.exists()
        return reader.header.get("name") == name or not reader.has_true_header

    def warnings(self) -> list[str]:
        return [
            f"{run}: " * self._every + str(each)
            for run, each in self.verdicts.items()
            if each.state != "sealed"
        ]

    def conclude(self, *, in_output: bool = False, was_said: bool = False) -> None:
        """A table that is saved to a file must not lose the warning."""
        for line in () if was_said else self.warnings():
            if in_output and not sys.stdout.isatty():
                print(printable(line))
            sys.stdout.flush()
            say(line)
        sys.stdout.flush()
        if any(each.state == "tampered" and not each.may_be_foreign for each in self.verdicts.values()):
            raise typer.Exit(NO)
