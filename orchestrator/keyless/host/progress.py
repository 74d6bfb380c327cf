"""Tells the user what slow work is under way."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from keyless.host.text import printable, say

if TYPE_CHECKING:
    import trio
    from rich.live import Live

_QUICK_SECONDS = 2


@dataclass(eq=False)
class Activity:
    title: str
    latest: str = ""

    def update(self, line: str) -> None:
        self.latest = printable(line.strip())[:200]


class Progress:
    """A line on stderr for each activity. On a terminal, running activities also show their latest output."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.was_interrupted = False
        self._quiet = quiet
        self._scopes: list[trio.CancelScope] = []
        self._activities: list[Activity] = []
        self._live: Live | None = None

    def tell(self, text: str) -> None:
        if not self._quiet:
            self.warn(printable(text))

    def warn(self, text: str) -> None:
        """Said even when quiet."""
        with self.paused():
            say(text)

    @contextmanager
    def activity(self, title: str, *, announced: bool = True) -> Iterator[Activity]:
        activity, started = Activity(printable(title)), time.monotonic()
        self._activities.append(activity)
        if sys.stderr.isatty() and not self._quiet:
            self._live = self._live or _show(self._activities)
        elif announced:
            self.tell(f"{activity.title} ...")
        try:
            yield activity
        finally:
            self._activities.remove(activity)
            if self._live and not self._activities:
                self._live.stop()
                self._live = None
        if announced:
            self.tell(f"{activity.title}: done in {time.monotonic() - started:.0f} s")

    @contextmanager
    def meter(self, title: str, unit: str = "files") -> Iterator[Callable[..., None]]:
        """For work that is mostly quick, and shows only once it is not. In a thread, counting can be cancelled."""
        import trio

        total, shown, due = 0.0, None, time.monotonic() + _QUICK_SECONDS

        def count(more: float = 1) -> None:
            nonlocal total, shown, due
            total += more
            if threading.get_ident() != own_thread:
                trio.from_thread.check_cancelled()
            if time.monotonic() > due:
                shown, due = shown or stack.enter_context(self.activity(title)), time.monotonic() + 0.1
                shown.update(f"{total:,.0f} {unit}")

        with ExitStack() as stack:
            own_thread = threading.get_ident()
            yield count

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Only `interrupt` cancels the block, and from then on any other at once."""
        import trio

        with trio.CancelScope(shield=True) as scope:
            self._scopes.append(scope)
            if self.was_interrupted:
                scope.cancel()
            try:
                yield
            finally:
                self._scopes.remove(scope)

    def interrupt(self) -> None:
        for scope in self._scopes:
            self.was_interrupted = True
            scope.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For writing to the same terminal."""
        if self._live:
            self._live.stop()
        yield
        if self._live:
            self._live = _show(self._activities)


def _show(activities: list[Activity]) -> "Live":
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.table import Table
    from rich.text import Text

    def render() -> Table:
        table = Table.grid(padding=(0, 1))
        for activity in list(activities):
            table.add_row(
                spinner,
                Text.assemble(
                    activity.title, "  ", (activity.latest, "dim"), no_wrap=True, overflow="ellipsis"
                ),
            )
        return table

    spinner = Spinner("dots")
    live = Live(
        console=Console(stderr=True),
        get_renderable=render,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    live.start()
    return live
